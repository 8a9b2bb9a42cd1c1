"""Divides a chain of row ops among blocks.

An op that cannot be divided, or whose reader needs all of its result, is repeated whole in every
block. So a small op, such as a router's softmax, does not leave one block with the wide ones too.
"""

from collections.abc import Collection, Hashable, Sequence

from attrs import frozen

from ..gpu import RowOp, RowOperand

_MOST_PARTS = 64


@frozen
class Division:
    parts: int
    whole: Collection[RowOp]
    """The ops that every block repeats."""

    def needs_all(self, op: RowOp, operand: RowOperand) -> bool:
        return op in self.whole or not operand.aligned_in(self.parts)


def divide(chain: Sequence[RowOp], rows: int, narrowest: int) -> Division:
    """Leaves each block about `narrowest` values or more. With many `rows`, the GPU has no idle
    blocks, so repeating an op costs more."""
    repeating = min(rows, 256) / 1024

    def cost(division: Division) -> float:
        whole = 1 + repeating * (division.parts - 1)
        shares = (whole if op in division.whole else 1 / division.parts for op in chain)
        return sum(_size(op) * share for op, share in zip(chain, shares, strict=True))

    most = max(min(max(map(_size, chain)) // narrowest, _MOST_PARTS), 1)
    return min((_into(chain, parts) for parts in range(1, most + 1)), key=cost)


def _into(chain: Sequence[RowOp], parts: int) -> Division:
    whole: set[RowOp] = set()
    needed: set[Hashable] = set()
    division = Division(parts, whole)
    for op in reversed(chain):
        if op.segments % parts or op.output in needed:
            whole.add(op)
        needed.update(each.source for each in op.inputs if division.needs_all(op, each))
    return division


def _size(op: RowOp) -> int:
    return max([op.width, *(each.width for each in op.inputs if each.aligned or each.slices > 1)])
