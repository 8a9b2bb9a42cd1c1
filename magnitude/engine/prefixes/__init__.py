"""Keeps computed prefixes between requests, in memory and on disk."""
