"""A graph as waves of kernel launches. Nothing here needs a GPU."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property, partial

from attrs import frozen

from magnitude.api import Choice, Graph, KVFormat, Value, fusion, page_groups, round_up
from magnitude.api.gpu import Programs, place_buffers

from .chains import write_chains
from .chip import Chip
from .layout import state_bytes
from .lowering import lower
from .lowering.context import MOST_GEMV_ROWS, Buffer, Context, GridOp, VulkanRowOp
from .schedule import schedule
from .source import Launch, Source

GEMV_ROWS = 1, 4, MOST_GEMV_ROWS


@frozen(eq=False)
class Dispatch:
    launch: Launch
    grid_op: GridOp | None = None
    """None for a wave's row ops."""


Waves = Sequence[Sequence[Dispatch]]


class Program:
    """The steps for all tokens, or those after them for output rows only, for up to `rows`."""

    def __init__(self, context: Context) -> None:
        self.rows, self._kept = context.rows, context.kept
        waves = schedule(lower(context))
        self.kv_splits = context.kv_splits
        last_read = {p: i for i, wave in enumerate(waves) for op in wave for p in op.reads}

        def read_after(index: int, place: Hashable) -> bool:
            return place in context.kept or last_read.get(place, 0) > index

        self.waves: list[list[Dispatch]] = []
        for index, wave in enumerate(waves):
            # Small kernels go first, so that they end in the shadow of the large ones.
            grid_ops = sorted(
                (t for t in wave if isinstance(t, GridOp)), key=lambda grid_op: grid_op.work(1, 1)
            )
            self.waves.append(
                [Dispatch(grid_op.write(grid_op.default), grid_op) for grid_op in grid_ops]
            )
            if row_ops := [op for op in wave if isinstance(op, VulkanRowOp)]:
                launch = write_chains(context, row_ops, partial(read_after, index))
                self.waves[-1].insert(0, Dispatch(launch))

    def tuned(self, choices: Mapping[Source, Choice]) -> Waves:
        """`choices` is keyed by the source that a kernel has by default."""
        return [
            [
                Dispatch(each.grid_op.write(choices[each.launch.source]), each.grid_op)
                if each.grid_op and each.launch.source in choices
                else each
                for each in wave
            ]
            for wave in self.waves
        ]

    @cached_property
    def workspace(self) -> tuple[int, dict[Buffer | Value, int]]:
        """Its bytes, and the offset of each place that is not kept."""
        uses = [
            [
                place
                for dispatch in wave
                for place in dispatch.launch.addresses
                if isinstance(place, Buffer | Value) and place not in self._kept
            ]
            for wave in self.waves
        ]
        return place_buffers(uses, self._bytes_of)

    def _bytes_of(self, place: Buffer | Value) -> int:
        nbytes = place.nbytes if isinstance(place, Buffer) else 4 * place.width * self.rows
        return round_up(nbytes, 256)


class VulkanPrograms(Programs[Program]):
    """All that a graph needs, for one chip and cache format."""

    def __init__(self, graph: Graph, chip: Chip, kv: KVFormat) -> None:
        groups = page_groups(graph, partial(state_bytes, kv=kv))

        def build(
            steps: Sequence[fusion.Step], rows: int, tail: bool, kept: Collection[Value]
        ) -> Program:
            context = Context(
                steps=steps, kv=kv, groups=groups, kept=kept, chip=chip, rows=rows, tail=tail
            )
            return Program(context)

        super().__init__(graph, groups, build, (*GEMV_ROWS, chip.max_rows), GEMV_ROWS)


def dispatches(*programs: Waves) -> list[Dispatch]:
    return [dispatch for waves in programs for wave in waves for dispatch in wave]
