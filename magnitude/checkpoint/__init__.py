"""Reads checkpoints: GGUF files, safetensors folders and hub repositories."""
