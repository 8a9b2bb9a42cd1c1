"""What a quantizer plugin contributes: weight formats to read, and recipes to write."""

from collections.abc import Callable

from attrs import frozen

from magnitude.checkpoint.base import Checkpoint
from magnitude.weights.formats import Conversion, Format, Recipe


@frozen
class Quantizer:
    name: str
    formats: tuple[Format, ...] = ()
    recipes: tuple[Recipe, ...] = ()
    conversions: tuple[Conversion, ...] = ()
    adapt: Callable[[Checkpoint], Checkpoint] | None = None
    """Gives a `format` to weights that need rearranging, or joining with companions such as scales,
    under their usual names and shapes. It sees every checkpoint, and reads no data itself."""
    methods: tuple[str, ...] = ()
    """The values of `quant_method` in config.json that `adapt` covers."""
