"""Primitive ops. With the operators and methods of `Value`, plugins build their own from these."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Literal

import numpy as np

from magnitude.graph import ops
from magnitude.graph.builder import require
from magnitude.graph.ops import UnaryFunction
from magnitude.graph.state import Recurrent, RecurrentState
from magnitude.graph.value import Operand, Value, as_value, binary


def position() -> Value:
    """Each token's position in its sequence, as a scalar."""
    return Value(ops.Position(), (), ())


def row_input(name: str, width: int) -> Value:
    """A row that comes with each token, such as an image's embedding. It is zeros for a token that
    was given none."""
    return Value(ops.Input(name), (), (width,))


def previous(x: Value) -> Value:
    """In a drafter's block: x of the row before, and zeros in the first row."""
    return Value(ops.Previous(), (x,), x.shape)


def apply(function: UnaryFunction, x: Value) -> Value:
    return Value(ops.Unary(function), (x,), x.shape)


def maximum(x: Operand, y: Operand) -> Value:
    return binary("maximum", x, y)


def minimum(x: Operand, y: Operand) -> Value:
    return binary("minimum", x, y)


def less(x: Operand, y: Operand) -> Value:
    """1 where x < y, else 0."""
    return binary("less", x, y)


def concat(values: Sequence[Value], axis: int = -1) -> Value:
    def join(x: Value, y: Value) -> Value:
        at = range(len(x.shape))[axis]
        before, after = x.shape[:at], x.shape[at + 1 :]
        fits = len(y.shape) == len(x.shape) and (y.shape[:at], y.shape[at + 1 :]) == (before, after)
        require(fits, f"cannot join shapes {x.shape} and {y.shape}")
        return Value(ops.Concat(prod(before)), (x, y), (*before, x.shape[at] + y.shape[at], *after))

    return reduce(join, values)


def top_k(x: Value, k: int) -> Value:
    """Indices of the k largest along the last axis, largest first."""
    require(0 < k <= x.shape[-1], f"cannot choose {k} of {x.shape[-1]}")
    return Value(ops.TopK(prod(x.shape[:-1])), (x,), (*x.shape[:-1], k))


def gather(x: Operand, indices: Value) -> Value:
    """Reads x at `indices` along the last axis; the other axes must agree."""
    x = as_value(x)
    require(x.shape[:-1] == indices.shape[:-1], f"cannot index {x.shape} by {indices.shape}")
    return Value(ops.Gather(prod(x.shape[:-1])), (x, indices), indices.shape)


def scatter(x: Operand, indices: Value, size: int) -> Value:
    """Adds x into `size` zeros along the last axis."""
    inputs = as_value(x).broadcast_to(*indices.shape), indices
    return Value(ops.Scatter(prod(indices.shape[:-1])), inputs, (*indices.shape[:-1], size))


def scan(kind: Literal["linear", "max"], a: Operand, b: Operand, before: bool = False) -> Value:
    """New recurrent state s, from 0: each token does s <- a * s + b, or s <- max(a + s, b).

    Returns s after the token, or `before` it. `scan("linear", 0, x, before=True)` is the previous
    token's x. Forks, snapshots and rollback need nothing more from the architecture.
    """
    operands = as_value(a), as_value(b)
    shape = np.broadcast_shapes(*(value.shape for value in operands))
    op = ops.Scan(kind, before, RecurrentState(prod(shape)))
    return Value(op, tuple(value.broadcast_to(*shape) for value in operands), shape)


class Carry:
    """One vector for each sequence, handed from token to token: from the target's last step to a
    drafter's first pass, and on from pass to pass."""

    def __init__(self, width: int) -> None:
        self._state = RecurrentState(width, Recurrent("drafter"))

    def swap(self, x: Value) -> Value:
        """Stores x, and gives what the token before stored."""
        return self._scan(as_value(0), x.reshape(-1))

    def read(self) -> Value:
        return self._scan(as_value(1), as_value(0))

    def _scan(self, a: Value, b: Value) -> Value:
        size = self._state.size
        inputs = a.broadcast_to(size), b.broadcast_to(size)
        return Value(ops.Scan("linear", True, self._state), inputs, (size,))
