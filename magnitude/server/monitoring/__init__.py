"""The access log, Prometheus metrics, and the figures of recent requests."""
