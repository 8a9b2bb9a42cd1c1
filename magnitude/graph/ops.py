"""The ops that a graph is made of.

Every value is a float32 matrix with one row a token. Heads lie side by side along a row.
"""

from itertools import count
from typing import ClassVar, Literal

from attrs import field, frozen

from magnitude.graph.rotary import Rotary
from magnitude.graph.state import KVCache
from magnitude.weights.tensor import Tensor

Activation = Literal["silu", "gelu_tanh", "sigmoid"]


class Op:
    rowwise: ClassVar[bool] = False
    """Whether an output row depends only on the same row of each input."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return ()


@frozen(eq=False)
class Embed(Op):
    """The row of `table` for each token."""

    table: Tensor

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.table,)


@frozen(eq=False)
class Linear(Op):
    """x @ weight.T + bias."""

    rowwise = True
    weight: Tensor
    bias: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.weight, self.bias) if self.bias else (self.weight,)


@frozen(eq=False)
class RMSNorm(Op):
    """Normalizes each run of `gain.columns` values: the whole row, or each head."""

    rowwise = True
    gain: Tensor
    epsilon: float

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.gain,)


@frozen(eq=False)
class Rope(Op):
    """Rotates each head by its token's position."""

    rotary: Rotary


@frozen(eq=False)
class CacheWrite(Op):
    """(keys, values) -> a value of width 0, which attention takes to be ordered after the write."""

    cache: KVCache


@frozen(eq=False)
class Attention(Op):
    """(queries, cache write) -> causal attention. Consecutive query heads share a cache head."""

    cache: KVCache
    scale: float


@frozen(eq=False)
class Activate(Op):
    rowwise = True
    function: Activation


@frozen(eq=False)
class Add(Op):
    rowwise = True


@frozen(eq=False)
class Multiply(Op):
    rowwise = True


@frozen(eq=False)
class Select(Op):
    """Keeps the rows whose outputs the step asked for. `Graph` inserts it."""


_serials = count()


@frozen(eq=False)
class Value:
    """The result of an op."""

    op: Op
    inputs: tuple["Value", ...] = field(repr=False)
    width: int
    selected: bool = False
    """Whether it has only the output rows, rather than one row a token."""
    serial: int = field(factory=lambda: next(_serials), init=False)
    """Order of creation, which is the order that the architecture's code reads in."""

    def __add__(self, other: "Value") -> "Value":
        return self._combine(Add(), other)

    def __mul__(self, other: "Value") -> "Value":
        return self._combine(Multiply(), other)

    def _combine(self, op: Op, other: "Value") -> "Value":
        if self.width != other.width:
            raise ValueError(f"cannot combine widths {self.width} and {other.width}")
        return Value(op, (self, other), self.width)
