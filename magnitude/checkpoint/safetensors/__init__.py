"""Reads folders of safetensors weights and JSON settings."""
