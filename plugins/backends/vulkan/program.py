"""A graph as waves of kernel launches. Nothing here needs a GPU."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from attrs import frozen

from magnitude.api import Choice, Graph, KVFormat, page_groups

from ..gpu import Exchange, GpuProgram, Programs, Send, default_choice
from .chains import write_chains
from .chip import Chip
from .layout import state_bytes
from .lowering import lower
from .lowering.context import MOST_GEMV_ROWS, Context, VulkanGridOp, VulkanRowOp
from .schedule import schedule
from .source import Launch, Source

GEMV_ROWS = 1, 4, MOST_GEMV_ROWS


@frozen(eq=False)
class Dispatch:
    launch: Launch
    grid_op: VulkanGridOp | None = None
    """The kernel of a wave's row ops has none."""
    row_ops: Sequence[VulkanRowOp] = ()


Waves = Sequence[Sequence[Dispatch]]


class Program(GpuProgram):
    def __init__(self, **fields: Any) -> None:
        self.context = context = Context(**fields)
        waves = schedule(lower(context))
        last_read = {p: i for i, wave in enumerate(waves) for op in wave for p in op.reads}

        def read_after(index: int, place: Hashable) -> bool:
            return place in context.kept or last_read.get(place, 0) > index

        # Writing is slow, and a request may be waiting while one kernel of many is changed.
        self._chosen = cache(lambda op, /, **choice: Dispatch(op.write(choice), op))
        self.waves: list[list[Dispatch]] = []
        cuts: dict[int, Exchange] = {}
        launched = 0
        for index, wave in enumerate(waves):
            # Small kernels go first, so that they end in the shadow of the large ones.
            grid_ops = [op for op in wave if isinstance(op, VulkanGridOp)]
            grid_ops.sort(key=lambda op: op.work(1, 1))
            self.waves.append([Dispatch(op.write(default_choice(op.space)), op) for op in grid_ops])
            if row_ops := [op for op in wave if isinstance(op, VulkanRowOp)]:
                launch = write_chains(context, row_ops, partial(read_after, index))
                self.waves[-1].insert(0, Dispatch(launch, row_ops=row_ops))
            for exchange in filter(None, (op.exchange for op in grid_ops)):
                cuts[launched + len(self.waves[-1]) * isinstance(exchange, Send)] = exchange
            launched += len(self.waves[-1])
        self.cuts = cuts

    def tuned(self, choices: Mapping[Source, Choice]) -> Waves:
        """`choices` is keyed by the source that a kernel has by default."""
        return [
            [
                self._chosen(each.grid_op, **choices[each.launch.source])
                if each.grid_op and each.launch.source in choices
                else each
                for each in wave
            ]
            for wave in self.waves
        ]

    def places(self) -> Iterator[Iterable[Hashable]]:
        return ([p for each in wave for p in each.launch.addresses] for wave in self.waves)


class VulkanPrograms(Programs[Program]):
    """All the programs of a graph, for one chip and cache format."""

    def __init__(self, graph: Graph, chip: Chip, kv: KVFormat) -> None:
        groups = page_groups(graph, partial(state_bytes, kv=kv))
        build = partial(Program, chip=chip, kv=kv)
        super().__init__(graph, groups, build, (*GEMV_ROWS, chip.max_rows), GEMV_ROWS)


def dispatches(*programs: Waves) -> list[Dispatch]:
    return [dispatch for waves in programs for wave in waves for dispatch in wave]
