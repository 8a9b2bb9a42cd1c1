"""A graph as lists of kernel launches. Nothing here needs a GPU."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from attrs import frozen

from magnitude.api import Choice, Graph, KVFormat, Value, page_groups

from ..gpu import (
    MAX_SPANS,
    GpuProgram,
    Programs,
    Send,
    Space,
    chains_of,
    default_choice,
)
from .chains import write_chain
from .chip import Chip
from .layout import state_bytes
from .lowering import lower_node
from .lowering.context import LIGHT, Context, CudaGridOp, CudaRowOp, KernelOp
from .lowering.gemv import GemvOp, gemv_space
from .schedule import is_light, schedule
from .source import KernelWriter, Launch, Source
from .triton_ops.op import TritonOp

MAX_ROWS = 2048
TOKEN_ROWS, OUTPUT_ROWS = (8, 16, 128, MAX_ROWS), (8, 16, MAX_SPANS)


@frozen(eq=False)
class Kernel:
    ops: Sequence[KernelOp]
    unsettled: Collection[Hashable]
    """What earlier kernels may still be writing when it starts."""
    space: Space

    @property
    def label(self) -> str:
        return " + ".join(op.label for op in self.ops if isinstance(op, CudaGridOp))


class Program(GpuProgram):
    context: Context

    def __init__(self, **fields: Any) -> None:
        self.context = context = Context(**fields)
        ops = context.lower(partial(lower_node, context))
        self._readers: dict[Hashable, list[KernelOp]] = defaultdict(list)
        for op in ops:
            for place in op.reads:
                self._readers[place].append(op)
        self.kernels: list[Kernel] = []
        unsettled: set[Hashable] = set()
        for group in schedule(ops):
            self.kernels.append(Kernel(group, unsettled, _space(group)))
            # A light kernel lets the next one start at once; the others, only after they waited.
            earlier = unsettled if is_light(group[0]) else set()
            unsettled = earlier | {place for op in group for place in op.writes}
        self.defaults = [self.write(kernel) for kernel in self.kernels]
        # Writing is slow, and a request may be waiting while one kernel of many is changed.
        self._chosen = cache(lambda kernel, /, **choice: self.write(kernel, choice))
        self.cuts = {
            index + isinstance(op.exchange, Send): op.exchange
            for index, kernel in enumerate(self.kernels)
            for op in kernel.ops
            if isinstance(op, CudaGridOp) and op.exchange
        }

    def write(self, kernel: Kernel, choice: Choice | None = None) -> Launch:
        uses_gemv, first = self.context.uses_gemv, kernel.ops[0]
        if isinstance(first, CudaGridOp) and not is_light(first):
            writer = KernelWriter(first.kind)
        else:
            writer = KernelWriter(LIGHT, *((512, 1) if uses_gemv else (256, 2)))
        choice = choice or default_choice(kernel.space)
        for grid_op in kernel.ops:
            if isinstance(grid_op, CudaGridOp):
                grid_op.write(writer, choice, kernel.unsettled)
        for chain in chains_of([op for op in kernel.ops if isinstance(op, CudaRowOp)]):

            def read_elsewhere(place: Hashable, own: Sequence[CudaRowOp] = chain) -> bool:
                return place in self.context.kept or any(r not in own for r in self._readers[place])

            write_chain(writer, chain, self.context, read_elsewhere)
        return writer.finish(pdl=uses_gemv)

    def launches(self, choices: Mapping[Source, Choice]) -> list[Launch]:
        """`choices` is keyed by the source that a kernel has by default."""
        return [
            self._chosen(kernel, **choices[default.source])
            if default.source in choices
            else default
            for kernel, default in zip(self.kernels, self.defaults, strict=True)
        ]

    def places(self) -> Iterator[Iterable[Hashable]]:
        return (launch.addresses for launch in self.defaults)


def _space(ops: Sequence[KernelOp]) -> Space:
    grid_ops = [op for op in ops if isinstance(op, CudaGridOp)]
    if gemvs := [op.gemv for op in grid_ops if isinstance(op, GemvOp)]:
        return gemv_space(gemvs)
    # The first op's values hold, but a later one may have a parameter that it lacks.
    return dict(ChainMap(*(dict(grid_op.space) for grid_op in grid_ops)))


class CudaPrograms(Programs[Program]):
    """All the programs of a graph, for one chip and cache format."""

    def __init__(
        self, graph: Graph, chip: Chip, kv: KVFormat, triton_ops: Mapping[Value, TritonOp] = {}
    ) -> None:
        groups = page_groups(graph, partial(state_bytes, kv=kv))
        build = partial(Program, graph=graph, chip=chip, kv=kv, triton_ops=triton_ops)
        # Streaming GEMVs take one token, so a step of one gets programs of its own.
        one = (1,) if chip.streams else ()
        super().__init__(graph, groups, build, one + TOKEN_ROWS, one + OUTPUT_ROWS, triton_ops)
