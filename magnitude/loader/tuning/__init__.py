"""Choosing kernel parameters and the cache format for one model on one device."""
