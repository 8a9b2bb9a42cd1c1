"""Reading the tensors of scales that accompany quantized weights."""

from collections.abc import Sequence
from math import prod

import numpy as np
from attrs import frozen

from magnitude.api import (
    Bytes,
    CheckpointError,
    FloatFormat,
    Floats,
    StoredTensor,
    UnsupportedError,
)

from .ggml_formats import FLOATS

EXPONENT_TYPES = ("F8_E8M0", "U8")
"""Files from before safetensors had a type for exponents store them as plain bytes."""


@frozen
class Grid:
    """A scale for each tile of a weight. Tiles at the bottom and right edges may be ragged."""

    scale: StoredTensor
    matrix: tuple[int, int]
    """Tiles start afresh with each matrix of a stack."""
    tile: tuple[int, int]

    def rows(self, start: int, stop: int) -> Floats:
        """[stop - start, tiles across]."""
        down, across = _tile_counts(self.matrix, self.tile)
        matrices, rows = np.divmod(np.arange(start, stop), self.matrix[0])
        tiles = matrices * down + rows // self.tile[0]
        first, last = int(tiles[0]), int(tiles[-1]) + 1
        values = _values(self.scale, first * across, last * across)
        by_row: Floats = values.reshape(-1, across).take(tiles - first, axis=0)
        return by_row


def grid(
    name: str, shape: tuple[int, ...], scale: StoredTensor, tiles: Sequence[tuple[int, int]] = ()
) -> Grid:
    """One scale in all, or for each matrix, each row, or each of the first `tiles` that fits."""
    if scale.type not in (*FLOATS, *EXPONENT_TYPES):
        raise UnsupportedError(f"the scale {scale.name} has the unsupported type {scale.type}")
    *stack, rows, columns = shape
    if prod(scale.shape) == 1:
        whole = (prod(shape[:-1]), columns)
        return Grid(scale, whole, whole)
    for tile in ((rows, columns), (1, columns), *tiles):
        if scale.shape in _spellings(stack, *_tile_counts((rows, columns), tile)):
            return Grid(scale, (rows, columns), tile)
    raise misfit(name, shape, scale)


def misfit(name: str, shape: tuple[int, ...], scale: StoredTensor) -> CheckpointError:
    return CheckpointError(
        f"{scale.name}, of shape {scale.shape}, does not fit {name}, of shape {shape}"
    )


def interleave(blocks: int, *parts: Bytes) -> Bytes:
    """Rows of `blocks` blocks, each with its share of every part's row, in turn."""
    rows = len(parts[0])
    shares = [part.reshape(rows, blocks, -1) for part in parts]
    return np.concatenate(shares, axis=2).reshape(rows, -1)


def _tile_counts(matrix: tuple[int, int], tile: tuple[int, int]) -> tuple[int, int]:
    return -(-matrix[0] // tile[0]), -(-matrix[1] // tile[1])


def _spellings(stack: Sequence[int], down: int, across: int) -> list[tuple[int, ...]]:
    """Last axes of 1 may be left out, and ModelOpt keeps the axes within a tile."""
    shapes = [(*stack, down, across), (*stack, down, 1, across, 1)]
    if across == 1:
        shapes += [(*stack, down), (*stack,)] if down == 1 else [(*stack, down)]
    return shapes


def _values(scale: StoredTensor, first: int, last: int) -> Floats:
    width = prod(scale.shape[-1:])
    raw = scale.read(first // width, -(-last // width))
    format: FloatFormat | None = FLOATS.get(scale.type)
    with np.errstate(over="ignore"):  # an exponent of 255 is not a number, and is reported later
        values = format.decode(raw) if format else np.ldexp(np.float32(1), raw.astype(int) - 127)
    return values.ravel()[first % width :][: last - first]
