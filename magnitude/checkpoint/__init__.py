"""Reads checkpoints: GGUF files, safetensors folders and hub repositories. See `open.py`."""
