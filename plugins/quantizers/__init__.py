"""GGML's types, quantized safetensors, and the recipes behind `--quantize`."""

from collections.abc import Callable

from magnitude.api import Quantizer, hookimpl

from .codebooks import expand_codebooks
from .companions import join_companions
from .conversions import CONVERSIONS
from .formats import FORMATS
from .recipes import RECIPES
from .settings import METHODS


@hookimpl
def register_quantizers(register: Callable[[Quantizer], None]) -> None:
    register(Quantizer("ggml", FORMATS, RECIPES, CONVERSIONS, adapt=expand_codebooks))
    register(Quantizer("companions", adapt=join_companions, methods=METHODS))
