"""Reading checkpoints: GGUF files, safetensors folders and hub repositories."""

from magnitude.checkpoint.opening import open_checkpoint

__all__ = ["open_checkpoint"]
