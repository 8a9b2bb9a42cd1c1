"""A graph as lists of kernel launches. Nothing here needs a GPU."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property, partial

from attrs import frozen

from magnitude.api import Choice, Experts, Graph, KVFormat, Value, fusion
from magnitude.api import gpu as planning

from .chains import write_chain
from .chip import Chip
from .layout import state_bytes
from .lowering import lower
from .lowering.task import LIGHT, Buffer, Context, Job, Mode, Space, Stage, Task
from .schedule import is_light, schedule
from .source import KernelWriter, Launch, Source, round_up

MAX_ROWS = 2048
TOKEN_ROWS, OUTPUT_ROWS = (8, 16, 128, MAX_ROWS), (8, 16, planning.MAX_SPANS)
_EIGHTS = {8: 1, 16: 2, planning.MAX_SPANS: 4, 128: 4, MAX_ROWS: 0}


@frozen(eq=False)
class Kernel:
    tasks: Sequence[Task]
    unsettled: Collection[Hashable]
    """What earlier kernels may still be writing when it starts."""
    space: Space

    @property
    def default(self) -> Choice:
        return {name: values[0] for name, values in self.space.items()}

    @property
    def label(self) -> str:
        return " + ".join(task.label for task in self.tasks if isinstance(task, Job))


class Program:
    """The steps for all tokens, or those after them for output rows only, in one mode."""

    def __init__(self, context: Context, selected: bool) -> None:
        self.mode = context.mode
        self._context = context
        self._rows = "batch.outputs" if selected else "batch.rows"
        tasks = lower(context, context.steps)
        self.divisions = context.divisions
        self._readers: dict[Hashable, list[Task]] = defaultdict(list)
        for task in tasks:
            for place in task.reads:
                self._readers[place].append(task)
        self.kernels: list[Kernel] = []
        unsettled: set[Hashable] = set()
        for group in schedule(tasks):
            self.kernels.append(Kernel(group, unsettled, _space(group, context.chip)))
            # A light kernel lets the next one start at once; the others, only after they waited.
            earlier = unsettled if is_light(group[0]) else set()
            unsettled = earlier | {place for task in group for place in task.writes}
        self.defaults = [self.write(kernel) for kernel in self.kernels]

    def write(self, kernel: Kernel, choice: Choice | None = None) -> Launch:
        streams, first = self._context.streams, kernel.tasks[0]
        if isinstance(first, Job) and not is_light(first):
            writer = KernelWriter(first.kind)
        else:
            writer = KernelWriter(LIGHT, *((512, 1) if streams else (256, 2)))
        choice = choice or kernel.default
        for job in kernel.tasks:
            if isinstance(job, Job):
                job.write(writer, choice, kernel.unsettled)
        for chain in planning.chains_of([task for task in kernel.tasks if isinstance(task, Stage)]):

            def read_elsewhere(place: Hashable, own: Sequence[Stage] = chain) -> bool:
                return place in self._context.kept or any(
                    r not in own for r in self._readers[place]
                )

            write_chain(writer, chain, self._rows, streams, read_elsewhere)
        # Products read weights before they wait, so they must not start while those are fetched.
        follows_fetch = any(isinstance(place, Experts) for place in kernel.unsettled)
        alone = follows_fetch or (isinstance(first, Job) and first.alone)
        return writer.finish(overlaps=streams and not alone)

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
        return planning.place_buffers(used, self._bytes_of)

    def _bytes_of(self, place: Buffer | Value) -> int:
        nbytes = place.nbytes if isinstance(place, Buffer) else 4 * place.width * self.mode.rows
        return round_up(nbytes, 256)


def _space(tasks: Sequence[Task], chip: Chip) -> Space:
    jobs = [task for task in tasks if isinstance(task, Job)]
    if not jobs:
        return {}
    small = sum(job.blocks for job in jobs) <= 2 * chip.multiprocessors
    return {**jobs[0].space, **(jobs[0].one_wave if small else {})}


class Programs(planning.Programs[Program]):
    """All that a graph needs, for one chip and cache format."""

    def __init__(self, graph: Graph, chip: Chip, kv: KVFormat) -> None:
        groups = planning.groups_of(graph, partial(state_bytes, kv=kv))

        def build(
            steps: Sequence[fusion.Step], rows: int, tail: bool, kept: Collection[Value]
        ) -> Program:
            mode = Mode(rows, _EIGHTS[rows])
            context = Context(
                steps=steps, kv=kv, groups=groups, kept=kept, graph=graph, chip=chip, mode=mode
            )
            return Program(context, tail)

        super().__init__(graph, groups, build, TOKEN_ROWS, OUTPUT_ROWS)
