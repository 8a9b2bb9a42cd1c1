"""Turns a conversation into a prompt, and the reply into reasoning, answer and tool calls."""
