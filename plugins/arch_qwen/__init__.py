"""Qwen2 to Qwen3.8: dense and mixture-of-experts, with or without Gated DeltaNet layers."""

from collections.abc import Callable

from magnitude.api import Architecture, hookimpl

from .model import build
from .names import IGNORED_TENSORS
from .settings import FAMILIES


@hookimpl
def register_architectures(register: Callable[[Architecture], None]) -> None:
    register(
        Architecture(
            name="qwen",
            families=tuple(FAMILIES),
            build=build,
            # From Qwen3.5 on, config.json leaves out the token that ends a turn.
            stop_tokens=("<|im_end|>", "<|endoftext|>"),
            ignored_tensors=IGNORED_TENSORS,
        )
    )
