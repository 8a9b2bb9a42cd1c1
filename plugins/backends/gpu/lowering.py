"""What a backend keeps track of while it turns fused nodes into kernels."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from attrs import Factory, define, frozen

from magnitude.api import Experts, KVFormat, PageGroup, State, Tensor, Value, fusion

from .kernel_ops import GridOp, RowOp
from .offloading.exchange import Exchange
from .split_kv import SplitKV

SAMPLED = "the tokens that the last step sampled"
Node = fusion.Node | Exchange
_Op = TypeVar("_Op", bound=GridOp | RowOp)


@frozen(eq=False)
class Buffer:
    """A part of the workspace, taken from the first kernel that names it to the last."""

    nbytes: int


@define(slots=False, kw_only=True)
class Lowering:
    """A backend's subclass adds its chip."""

    nodes: Sequence[Node]
    rows: int
    """The most rows that the program runs."""
    tail: bool
    """Whether the nodes run only on the rows that need outputs."""
    kv: KVFormat
    groups: Sequence[PageGroup]
    kept: Collection[Value]
    """The values that are read after these nodes."""
    offloaded: Mapping[Tensor, Experts]
    kv_splits: list[SplitKV] = Factory(list)
    absorbed: set[Value] = Factory(set)
    """Values whose node was done as a part of an earlier one."""
    written: set[Hashable] = Factory(set)
    """The places that the ops lowered so far write."""
    made: dict[Hashable, Buffer] = Factory(dict)
    """Operands and routes, which several matmuls may share."""
    postponed: dict[Value, Any] = Factory(dict)
    """Grid ops that take the place of the last node that they absorbed."""

    def lower(self, ops_of: Callable[[Node], Iterable[_Op]]) -> list[_Op]:
        """The ops of all nodes, in order. `ops_of` never sees a node that was absorbed."""
        lowered = []
        for node in self.nodes:
            match node:
                case fusion.Single(value) if value in self.absorbed:
                    own: Iterable[_Op] = [self.postponed[value]] if value in self.postponed else []
                case _:
                    own = ops_of(node)
            for op in own:
                lowered.append(op)
                self.written.update(op.writes)
        return lowered

    def buffer(self, row_bytes: int) -> Buffer:
        return Buffer(self.rows * row_bytes)

    def group_of(self, state: State) -> PageGroup:
        return next(group for group in self.groups if state in group.offsets)

    def work_list(self, split_kv: SplitKV) -> int:
        """The number of the batch's work list for this split, which equal layers share."""
        if split_kv not in self.kv_splits:
            self.kv_splits.append(split_kv)
        return self.kv_splits.index(split_kv)

    @cached_property
    def readers(self) -> Mapping[Value, list[Node]]:
        readers: dict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in node.reads:
                readers[value].append(node)
        return readers

    def only_reader(self, value: Value) -> Value | None:
        """The value's only reader, if that is a node of its own and is not yet absorbed."""
        match self.readers[value]:
            case [fusion.Single(reader)] if value not in self.kept and reader not in self.absorbed:
                return reader
        return None
