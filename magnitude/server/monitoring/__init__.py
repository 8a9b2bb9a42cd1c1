"""The access log, and the figures of recent requests."""
