"""Magnitude and other servers, timed alike from outside: `magnitude bench --text`."""
