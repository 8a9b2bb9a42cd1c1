"""What a backend keeps track of while it turns fused steps into kernels."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property

from attrs import Factory, define

from magnitude.api.gpu.split_kv import SplitKV
from magnitude.graph import fusion
from magnitude.graph.pages import PageGroup
from magnitude.graph.value import Value
from magnitude.interfaces.backend import KVFormat


@define(slots=False, kw_only=True)
class Lowering:
    """A backend's subclass adds its chip and the size of the step."""

    steps: Sequence[fusion.Step]
    kv: KVFormat
    groups: Sequence[PageGroup]
    kept: Collection[Value]
    """The values that are read after these steps."""
    kv_splits: list[SplitKV] = Factory(list)
    absorbed: set[Value] = Factory(set)
    """Values whose step was done as a part of an earlier one."""
    written: set[Hashable] = Factory(set)
    """By the kernel ops so far."""

    @cached_property
    def readers(self) -> Mapping[Value, list[fusion.Step]]:
        readers: dict[Value, list[fusion.Step]] = defaultdict(list)
        for step in self.steps:
            for value in step.reads:
                readers[value].append(step)
        return readers

    def only_reader(self, value: Value) -> Value | None:
        """The op that alone reads it, if that is a step of its own and nobody took it yet."""
        match self.readers[value]:
            case [fusion.Single(reader)] if value not in self.kept and reader not in self.absorbed:
                return reader
        return None
