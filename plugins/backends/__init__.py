"""Backends: each runs graphs on one kind of device."""
