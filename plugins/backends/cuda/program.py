"""A graph as lists of kernel launches. Nothing here needs a GPU."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property

from attrs import frozen

from magnitude.api import Choice, Graph, KVFormat, UnsupportedError, Value, digest, fusion, ops

from .batch import MAX_GROUPS, MAX_ROWS, MAX_WORK_LISTS
from .chains import chains_of, write_chain
from .chip import Chip
from .division import MAX_SPANS
from .lowering import lower
from .lowering.task import LIGHT, Buffer, Context, Job, Mode, Space, Stage, Task
from .pages import groups_of
from .schedule import is_light, schedule
from .source import KernelWriter, Launch, Source, round_up
from .space import Space as Memory

TOKEN_MODES = (Mode(8, 1), Mode(16, 2), Mode(128, 4), Mode(MAX_ROWS, 0))
OUTPUT_MODES = (Mode(8, 1), Mode(16, 2), Mode(MAX_SPANS, 4))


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
        if len(self.divisions) > MAX_WORK_LISTS:
            raise UnsupportedError(
                f"the cuda backend runs up to {MAX_WORK_LISTS} kinds of attention"
            )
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
        for chain in chains_of([task for task in kernel.tasks if isinstance(task, Stage)]):

            def read_elsewhere(place: Hashable, own: Sequence[Stage] = chain) -> bool:
                return place in self._context.kept or any(
                    r not in own for r in self._readers[place]
                )

            write_chain(writer, chain, self._rows, streams, read_elsewhere)
        return writer.finish(overlaps=streams)

    def launches(self, choices: Mapping[Source, Choice]) -> list[Launch]:
        """`choices` is keyed by the source that a kernel has by default."""
        return [
            self.write(kernel, choices[default.source]) if default.source in choices else default
            for kernel, default in zip(self.kernels, self.defaults, strict=True)
        ]

    @cached_property
    def workspace(self) -> tuple[int, dict[Hashable, int]]:
        """Its bytes, and the offset of each place that is not kept."""
        kept = self._context.kept
        used = [
            [p for p in launch.addresses if isinstance(p, Buffer | Value) and p not in kept]
            for launch in self.defaults
        ]
        last = {place: index for index, places in enumerate(used) for place in places}
        memory, offsets = Memory(), dict[Hashable, int]()
        for index, places in enumerate(used):
            for place in places:
                if place not in offsets:
                    size = place.nbytes if isinstance(place, Buffer) else self._bytes_of(place)
                    offsets[place] = memory.take(round_up(size, 256)) or 0
            for place in places:
                if last[place] == index:
                    memory.give_back(offsets[place])
        return memory.peak, offsets

    def _bytes_of(self, value: Value) -> int:
        return 4 * value.width * self.mode.rows


def _space(tasks: Sequence[Task], chip: Chip) -> Space:
    jobs = [task for task in tasks if isinstance(task, Job)]
    if not jobs:
        return {}
    small = sum(job.blocks for job in jobs) <= 2 * chip.multiprocessors
    return {**jobs[0].space, **(jobs[0].one_wave if small else {})}


class Programs:
    """All that a graph needs, for one chip and cache format."""

    def __init__(self, graph: Graph, chip: Chip, kv: KVFormat, target: Graph | None = None) -> None:
        """A draft graph has the weights and the state of its `target`."""
        whole = target or graph
        self.groups = groups_of(whole, kv)
        if len(self.groups) > MAX_GROUPS:
            raise UnsupportedError(f"the cuda backend holds up to {MAX_GROUPS} kinds of state")
        token_modes = OUTPUT_MODES if target else TOKEN_MODES
        self.outputs = graph.outputs
        sources = [value.inputs[0] for value in graph.values if isinstance(value.op, ops.Select)]
        self.kept = {value: 4 * value.width * token_modes[-1].rows for value in sources}
        """The bytes of each value that outlives its program."""
        self.kept |= {value: 4 * value.width * MAX_SPANS for value in graph.outputs.values()}
        steps = fusion.fuse(graph)

        def program(mode: Mode, selected: bool) -> Program:
            own = [step for step in steps if any(v.selected for v in step.writes) == selected]
            return Program(Context(whole, own, chip, kv, self.groups, mode, self.kept), selected)

        self.for_tokens = [program(mode, selected=False) for mode in token_modes]
        self.for_outputs = [program(mode, selected=True) for mode in OUTPUT_MODES]
        self.draft = Programs(graph.draft, chip, kv, graph) if graph.draft else None
        self.all: list[Program] = [*self.for_tokens, *self.for_outputs]
        """The draft's too."""
        self.all += self.draft.all if self.draft else ()
        self.workspace_bytes = max(program.workspace[0] for program in self.all)

    def body(self, rows: int) -> Program:
        return _smallest(self.for_tokens, rows)

    def tail(self, outputs: int) -> Program:
        return _smallest(self.for_outputs, outputs)


def _smallest(programs: Sequence[Program], rows: int) -> Program:
    if rows > programs[-1].mode.rows:
        raise ValueError(f"a step takes up to {programs[-1].mode.rows} rows, not {rows}")
    return next(program for program in programs if rows <= program.mode.rows)


def tuning_key(identity: str, default: Source) -> str:
    return digest(identity, default.text)
