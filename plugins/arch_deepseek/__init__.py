"""DeepSeek V2 and V2-Lite, V3 and R1, V3.2, and V4."""

from collections.abc import Callable

from magnitude.api import Architecture, GraphDrafter, hookimpl

from . import dspark, mtp
from .chat_syntax import CALLS, REASONING
from .model import LATENT_FAMILIES, V4_FAMILIES, build
from .names import IGNORED_TENSORS


@hookimpl
def register_architectures(register: Callable[[Architecture], None]) -> None:
    for name, families, sampling in (
        ("deepseek", LATENT_FAMILIES, {"temperature": 0.6, "top_p": 0.95}),
        ("deepseek4", V4_FAMILIES, {"temperature": 1.0, "top_p": 1.0}),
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


@hookimpl
def register_drafters(register: Callable[[GraphDrafter], None]) -> None:
    for drafter in (*mtp.DRAFTERS, *dspark.DRAFTERS):
        register(drafter)
