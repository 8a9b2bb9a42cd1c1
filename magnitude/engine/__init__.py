"""Scheduling, state, sampling and the engine thread."""
