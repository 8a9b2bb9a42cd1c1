"""Floats, GGML's block formats, and the recipes behind `--quantize`."""

from collections.abc import Callable

from magnitude.api import Quantizer, hookimpl

from .conversions import CONVERSIONS
from .formats import FORMATS
from .recipes import RECIPES


@hookimpl
def register_quantizers(register: Callable[[Quantizer], None]) -> None:
    register(Quantizer("ggml", FORMATS, RECIPES, CONVERSIONS))
