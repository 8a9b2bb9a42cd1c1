"""Parses reasoning and tool calls while they are generated."""
