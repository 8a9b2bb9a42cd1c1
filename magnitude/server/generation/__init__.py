"""Runs a request on a loaded model: collects its output, and answers its inline tool calls."""
