"""DFlash, DFlash2 and DSpark: a few Qwen3 layers that draft a whole block of tokens in one pass."""

from functools import partial

from magnitude.api import Checkpoint, Draft, DraftSource, GraphDrafter

from . import from_config, from_gguf, model

_ONLY_FOR_TRAINING = ("t2d", "verifier_lm_head.weight", "verifier_norm.weight")


def method_of(checkpoint: Checkpoint) -> str | None:
    if not (from_gguf if checkpoint.container == "gguf" else from_config).reads(checkpoint):
        return None
    if any("markov_w1" in name for name in checkpoint.tensors):
        return "dspark"
    return "dflash2" if any("selector" in name for name in checkpoint.tensors) else "dflash"


def build(source: DraftSource) -> Draft:
    read = from_gguf.read if source.checkpoint.container == "gguf" else from_config.read
    return model.build(read(source.checkpoint), source)


def _is(method: str, checkpoint: Checkpoint) -> bool:
    return method_of(checkpoint) == method


DRAFTERS = tuple(
    GraphDrafter(
        name=name, reads=partial(_is, name), build=build, ignored_tensors=_ONLY_FOR_TRAINING
    )
    for name in ("dflash", "dflash2", "dspark")
)
