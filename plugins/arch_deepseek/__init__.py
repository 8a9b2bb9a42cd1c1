"""DeepSeek V2 and V2-Lite, V3 and R1, V3.2, and V4."""

from collections.abc import Callable

from magnitude.api import Architecture, hookimpl

from . import from_gguf, from_transformers
from .model import build
from .names import IGNORED_TENSORS


@hookimpl
def register_architectures(register: Callable[[Architecture], None]) -> None:
    register(
        Architecture(
            name="deepseek",
            families=(*from_transformers.FAMILIES, *from_gguf.FAMILIES),
            build=build,
            stop_tokens=("<｜end▁of▁sentence｜>",),
            start_token="<｜begin▁of▁sentence｜>",
            ignored_tensors=IGNORED_TENSORS,
        )
    )
