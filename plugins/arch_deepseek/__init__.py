"""DeepSeek V2 and V2-Lite, V3 and R1, V3.2, and V4."""

from collections.abc import Callable

from magnitude.api import Architecture, hookimpl

from . import from_gguf, from_transformers
from .model import build
from .names import IGNORED_TENSORS
from .syntax import CALLS, REASONING

_COMPRESSED = (from_transformers.V4, from_gguf.V4)
_LATENT = tuple(
    family
    for family in (*from_transformers.FAMILIES, *from_gguf.FAMILIES)
    if family not in _COMPRESSED
)


@hookimpl
def register_architectures(register: Callable[[Architecture], None]) -> None:
    for name, families, sampling in (
        ("deepseek", _LATENT, {"temperature": 0.6, "top_p": 0.95}),
        ("deepseek4", _COMPRESSED, {"temperature": 1.0, "top_p": 1.0}),
    ):
        register(
            Architecture(
                name=name,
                families=families,
                build=build,
                stop_tokens=("<｜end▁of▁sentence｜>",),
                start_token="<｜begin▁of▁sentence｜>",
                sampling=sampling,
                ignored_tensors=IGNORED_TENSORS,
                reasoning=REASONING,
                calls=CALLS,
            )
        )
