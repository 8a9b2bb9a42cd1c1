"""One small graph, and the random data that it is built from."""

from collections.abc import Callable, Mapping
from math import prod

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike

from magnitude.graph.builder import embed
from magnitude.graph.value import Value
from magnitude.weights.formats import Bytes, FactorKind, FloatFormat, Floats, Format
from magnitude.weights.tensor import Tensor

Outputs = Mapping[str, Value]

FLOAT32 = 1e-4
"""The error of reordered sums and polynomial approximations."""
HALF_OPERANDS = 2e-3
"""A matmul may round its operands to 16-bit floats."""
BYTE_OPERANDS = 0.03
"""Quantized weights or caches allow 8-bit operands: 0.7% each time, more for the worst row."""


@frozen
class Case:
    name: str
    build: Callable[["Data"], Outputs]
    tolerance: float = FLOAT32
    kv: str = "f16"
    length: int = 149
    tuned: bool = False
    """Give every kernel parameter its last value, rather than its default."""


class Data:
    """Inputs are table lookups, so they depend on no other op. No token occurs twice."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.random = np.random.default_rng(0)
        self.tokens: list[int] = self.random.permutation(length).tolist()

    def given(self, rows: ArrayLike) -> Value:
        """The value that is `rows[p]` at position p."""
        values = np.asarray(rows, np.float32)
        table = values.reshape(self.length, -1)[np.argsort(self.tokens)]
        return embed(Tensor.constant("inputs", table)).reshape(*values.shape[1:])

    def normal(self, *shape: int, size: float = 1.0) -> Value:
        return self.given(self.random.normal(0, size, (self.length, *shape)))

    def uniform(self, low: float, high: float, *shape: int) -> Value:
        return self.given(self.random.uniform(low, high, (self.length, *shape)))

    def integers(self, low: int, high: int, *shape: int) -> Value:
        return self.given(self.random.integers(low, high, (self.length, *shape)))

    def bytes_exact(self, *shape: int) -> Value:
        """Values that lose nothing as int8 with a scale for each 32, or as 16-bit floats."""
        codes = self.random.integers(-127, 128, (self.length, prod(shape) // 32, 32))
        codes[..., 5] = self.random.choice([-127, 127], codes.shape[:2])
        scales = 2.0 ** self.random.integers(-8, -5, (*codes.shape[:2], 1))
        return self.given((codes * scales).reshape(self.length, *shape))

    def constant(self, *shape: int) -> Tensor:
        return Tensor.constant("constant", self.random.standard_normal(shape))

    def matrix(self, format: Format, *shape: int) -> Tensor:
        """Every code and factor is random. A result has about the size of its input."""
        rows, size = prod(shape[:-1]), shape[-1] ** -0.5
        if isinstance(format, FloatFormat):
            raw = _stored(self.random.normal(0, size, (rows, shape[-1])), format.kind)
        else:
            count = prod(shape) // format.block
            raw = self.random.integers(0, 256, (count, format.block_bytes), np.uint8)
            factors = [factor for factor in (format.scale, format.minimum) if factor]

            def fill(scale: float) -> Floats:
                for factor in factors:
                    stored = _stored(self.random.uniform(-scale, scale, (count, 1)), factor.kind)
                    raw[:, factor.byte : factor.byte + stored.shape[1]] = stored
                return format.decode(raw)

            fill(size / float(fill(1).std()))
            raw = raw.reshape(rows, -1)
        return Tensor(f"random {format.name}", shape, format, lambda a, b: raw[a:b])


def _stored(values: ArrayLike, kind: FactorKind) -> Bytes:
    floats = np.ascontiguousarray(values, "<f4")
    if kind == "e8m0":
        return np.asarray(floats.view("<u4") >> 23, np.uint8)
    if kind == "bf16":
        return np.asarray(floats.view("<u4") >> 16, "<u2").view(np.uint8)
    return floats.astype("<f2" if kind == "f16" else "<f4").view(np.uint8)
