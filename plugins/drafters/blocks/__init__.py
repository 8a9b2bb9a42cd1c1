"""DFlash, DFlash2 and DSpark: a few Qwen3 layers that draft a whole block of tokens in one pass."""

from magnitude.api import Checkpoint, Draft, DraftSource

from . import from_config, from_gguf, model


def reads(checkpoint: Checkpoint) -> bool:
    return (from_gguf if checkpoint.container == "gguf" else from_config).reads(checkpoint)


def build(source: DraftSource) -> Draft:
    read = from_gguf.read if source.checkpoint.container == "gguf" else from_config.read
    return model.build(read(source.checkpoint), source)
