"""Lazy tensors: a shape, a format, and a way to read some rows."""

from collections.abc import Callable
from math import prod

import numpy as np
from attrs import field, frozen
from numpy.typing import ArrayLike

from magnitude.weights.formats import Bytes, FloatFormat, Floats, Format

RowReader = Callable[[int, int], Bytes]
"""(start, stop) -> those rows as stored, [stop - start, row bytes]. Safe from any thread."""


@frozen(eq=False)
class Tensor:
    """A weight. Shapes are in PyTorch order; a row runs along the last axis."""

    name: str
    shape: tuple[int, ...]
    format: Format
    read: RowReader = field(repr=False)

    @classmethod
    def constant(cls, name: str, values: ArrayLike) -> "Tensor":
        array = np.ascontiguousarray(values, dtype="<f4")
        rows = array.reshape(-1, array.shape[-1]).view(np.uint8)
        return cls(name, array.shape, FloatFormat("F32", "f32"), lambda a, b: rows[a:b])

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        return self.columns // self.format.block * self.format.block_bytes

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def floats(self) -> Floats:
        """Read and decode all of it."""
        return self.format.decode(self.read(0, self.rows)).reshape(self.shape)

    def row_range(self, start: int, stop: int) -> "Tensor":
        """Some rows of a matrix, such as one projection out of a fused one."""
        return Tensor(
            f"{self.name}[{start}:{stop}]",
            (stop - start, self.columns),
            self.format,
            lambda a, b: self.read(start + a, start + b),
        )
