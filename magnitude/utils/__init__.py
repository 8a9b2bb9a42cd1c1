"""Logging, stored files, system resources and worker processes."""
