"""A graph as lists of kernel launches. Nothing here needs a GPU."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property, partial

from attrs import frozen

from magnitude.api import Choice, Experts, Graph, KVFormat, Value, fusion, page_groups, round_up
from magnitude.api.gpu import MAX_SPANS, Programs, chains_of, place_buffers

from .chains import write_chain
from .chip import Chip
from .layout import state_bytes
from .lowering import lower
from .lowering.context import LIGHT, Buffer, Context, CudaRowOp, GridOp, KernelOp, Mode, Space
from .schedule import is_light, schedule
from .source import KernelWriter, Launch, Source

MAX_ROWS = 2048
TOKEN_ROWS, OUTPUT_ROWS = (8, 16, 128, MAX_ROWS), (8, 16, MAX_SPANS)
_EIGHTS = {8: 1, 16: 2, MAX_SPANS: 4, 128: 4, MAX_ROWS: 0}


@frozen(eq=False)
class Kernel:
    ops: Sequence[KernelOp]
    unsettled: Collection[Hashable]
    """What earlier kernels may still be writing when it starts."""
    space: Space

    @property
    def default(self) -> Choice:
        return {name: values[0] for name, values in self.space.items()}

    @property
    def label(self) -> str:
        return " + ".join(op.label for op in self.ops if isinstance(op, GridOp))


class Program:
    """The steps for all tokens, or those after them for output rows only, in one mode."""

    def __init__(self, context: Context, selected: bool) -> None:
        self.mode = context.mode
        self._context = context
        self._rows = "batch.outputs" if selected else "batch.rows"
        ops = lower(context, context.steps)
        self.kv_splits = context.kv_splits
        self._readers: dict[Hashable, list[KernelOp]] = defaultdict(list)
        for op in ops:
            for place in op.reads:
                self._readers[place].append(op)
        self.kernels: list[Kernel] = []
        unsettled: set[Hashable] = set()
        for group in schedule(ops):
            self.kernels.append(Kernel(group, unsettled, _space(group, context.chip)))
            # A light kernel lets the next one start at once; the others, only after they waited.
            earlier = unsettled if is_light(group[0]) else set()
            unsettled = earlier | {place for op in group for place in op.writes}
        self.defaults = [self.write(kernel) for kernel in self.kernels]

    def write(self, kernel: Kernel, choice: Choice | None = None) -> Launch:
        uses_gemv, first = self._context.uses_gemv, kernel.ops[0]
        if isinstance(first, GridOp) and not is_light(first):
            writer = KernelWriter(first.kind)
        else:
            writer = KernelWriter(LIGHT, *((512, 1) if uses_gemv else (256, 2)))
        choice = choice or kernel.default
        for grid_op in kernel.ops:
            if isinstance(grid_op, GridOp):
                grid_op.write(writer, choice, kernel.unsettled)
        for chain in chains_of([op for op in kernel.ops if isinstance(op, CudaRowOp)]):

            def read_elsewhere(place: Hashable, own: Sequence[CudaRowOp] = chain) -> bool:
                return place in self._context.kept or any(
                    r not in own for r in self._readers[place]
                )

            write_chain(writer, chain, self._rows, uses_gemv, read_elsewhere)
        # Matmuls read weights before they wait, so they must not start while those are fetched.
        follows_fetch = any(isinstance(place, Experts) for place in kernel.unsettled)
        alone = follows_fetch or (isinstance(first, GridOp) and first.alone)
        return writer.finish(pdl=uses_gemv and not alone)

    def launches(self, choices: Mapping[Source, Choice]) -> list[Launch]:
        """`choices` is keyed by the source that a kernel has by default."""
        return [
            self.write(kernel, choices[default.source]) if default.source in choices else default
            for kernel, default in zip(self.kernels, self.defaults, strict=True)
        ]

    @cached_property
    def workspace(self) -> tuple[int, dict[Buffer | Value, int]]:
        """Its bytes, and the offset of each place that is not kept."""
        kept = self._context.kept
        used = [
            [p for p in launch.addresses if isinstance(p, Buffer | Value) and p not in kept]
            for launch in self.defaults
        ]
        return place_buffers(used, self._bytes_of)

    def _bytes_of(self, place: Buffer | Value) -> int:
        nbytes = place.nbytes if isinstance(place, Buffer) else 4 * place.width * self.mode.rows
        return round_up(nbytes, 256)


def _space(ops: Sequence[KernelOp], chip: Chip) -> Space:
    grid_ops = [op for op in ops if isinstance(op, GridOp)]
    if not grid_ops:
        return {}
    small = sum(grid_op.blocks for grid_op in grid_ops) <= 2 * chip.multiprocessors
    return {**grid_ops[0].space, **(grid_ops[0].one_wave if small else {})}


class CudaPrograms(Programs[Program]):
    """All that a graph needs, for one chip and cache format."""

    def __init__(self, graph: Graph, chip: Chip, kv: KVFormat) -> None:
        groups = page_groups(graph, partial(state_bytes, kv=kv))

        def build(
            steps: Sequence[fusion.Step], rows: int, tail: bool, kept: Collection[Value]
        ) -> Program:
            mode = Mode(rows, _EIGHTS[rows])
            context = Context(
                steps=steps, kv=kv, groups=groups, kept=kept, graph=graph, chip=chip, mode=mode
            )
            return Program(context, tail)

        super().__init__(graph, groups, build, TOKEN_ROWS, OUTPUT_ROWS)
