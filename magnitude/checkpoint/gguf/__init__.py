"""Reads GGUF files, and rebuilds their tokenizers."""
