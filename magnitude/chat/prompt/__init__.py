"""Renders and tokenizes a conversation."""
