"""The two kinds of op that a backend lowers a graph to, and makes its kernels of.

A row op stays within one row. Row ops that feed each other form a chain, which one block of threads
runs without leaving the kernel. A grid op, such as a matmul, has a grid of blocks to itself.
"""

from collections.abc import Hashable, Mapping, Sequence
from math import gcd, prod
from typing import TypeVar

from attrs import Factory, frozen

from magnitude.api import Choice, Value, ops

from .offloading.exchange import Exchange

Space = Mapping[str, Sequence[int]]
"""The values of each tunable parameter, the default first."""
_MOST_PARTS = 64


def default_choice(space: Space) -> Choice:
    return {name: values[0] for name, values in space.items()}


@frozen(eq=False, kw_only=True)
class GridOp:
    """An op with blocks of its own. A backend's subclass adds the code."""

    reads: Sequence[Hashable]
    writes: Sequence[Hashable]
    space: Space = Factory(dict)
    label: str = ""
    """The label tells people which of its kind the op is."""
    exchange: Exchange | None = None
    """Set if the op is a `Send` or a `Merge`."""


@frozen
class RowOperand:
    source: Hashable
    """A place with a row of floats for each row, or a `Tensor`, which is the same for all."""
    width: int
    aligned: bool = True
    """Whether each part of the output depends on only the same part of this."""
    slices: int = 1
    """If not, that still holds for any number of parts that divides this."""

    def aligned_in(self, parts: int) -> bool:
        return self.aligned or self.slices % parts == 0


def input_of(value: Value, aligned: bool = True, slices: int = 1) -> RowOperand:
    constant = value.op.values if isinstance(value.op, ops.Constant) else None
    return RowOperand(constant or value, value.width, aligned, slices)


@frozen(eq=False, kw_only=True)
class RowOp:
    """An op within one row. A backend's subclass adds the code."""

    inputs: Sequence[RowOperand] = ()
    output: Hashable = None
    width: int = 0
    segments: int = 1
    """Any divisor of this many equal parts can be computed apart."""
    scratch: int = 0
    """The floats of shared memory that it needs for itself."""
    far_reads: Sequence[Hashable] = ()
    """What it reads that is not its own row of floats, and so must come from an earlier kernel."""
    far_writes: Sequence[Hashable] = ()

    @property
    def reads(self) -> list[Hashable]:
        return [*(each.source for each in self.inputs), *self.far_reads]

    @property
    def writes(self) -> list[Hashable]:
        return [*filter(None, [self.output]), *self.far_writes]


_RowOp = TypeVar("_RowOp", bound=RowOp)


def chains_of(row_ops: Sequence[_RowOp]) -> list[list[_RowOp]]:
    chains: list[list[_RowOp]] = []
    for row_op in row_ops:
        sources = {each.source for each in row_op.inputs}
        joined = [chain for chain in chains if any(s.output in sources for s in chain)]
        members = {row_op, *(s for chain in joined for s in chain)}
        chains = [chain for chain in chains if chain not in joined]
        chains.append([s for s in row_ops if s in members])
    return chains


def parts_of(chain: Sequence[RowOp], narrowest: int) -> int:
    """Among how many blocks a row can be divided, leaving each about `narrowest` values or more."""
    outputs = {row_op.output for row_op in chain}
    inputs = [each for row_op in chain for each in row_op.inputs]
    if any(each.source in outputs and not each.aligned for each in inputs):
        return 1
    segments = gcd(*(row_op.segments for row_op in chain))
    widest = max([row_op.width for row_op in chain] + [x.width for x in inputs if x.aligned])
    most = max(min(widest // narrowest, _MOST_PARTS), 1)
    return next(parts for parts in range(most, 0, -1) if segments % parts == 0)


def contiguous(shape: ops.Shape, strides: ops.Shape) -> bool:
    return all(size == 1 or strides[i] == prod(shape[i + 1 :]) for i, size in enumerate(shape))


def slices_of(width: int, shape: ops.Shape, strides: ops.Shape, offset: int = 0) -> int:
    """The `RowOperand.slices` of a row that is read through this view."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    (count, step), *inner = axes or [(1, width)]
    reach = [(size - 1) * stride for size, stride in inner]
    within = min([0, *reach]) >= 0 and offset + sum(reach) < step
    return count if within and count * step == width else 1


def padded_view(shape: ops.Shape, strides: ops.Shape) -> tuple[ops.Shape, ops.Shape]:
    """The sizes and strides of a view as kernels take them, with `ops.MAX_AXES` axes."""
    padding = ops.MAX_AXES - len(shape)
    if contiguous(shape, strides):
        return (1, 1, 1, 1), (1, 0, 0, 0)
    return (1,) * padding + shape, (0,) * padding + strides
