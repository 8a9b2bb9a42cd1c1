"""Reads JSON schemas, and validates values against them."""
