"""Offers a model's kernels for tuning.

Decoding kernels overlap their neighbours, so a candidate is timed in its place in a whole step.
Prefill kernels are long enough to be timed alone.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
from attrs import frozen

from magnitude.api import (
    Choice,
    Floats,
    Graph,
    Trial,
    Tunable,
    Value,
    planning,
)

from .driver import Call
from .plan import CudaPlan, Machine
from .program import MAX_ROWS, Program, Programs, tuning_key
from .source import Source

TOLERANCE = 0.01
"""Candidates only reorder sums, but that can change how an operand is rounded."""


@frozen
class _Trial:
    seconds: Callable[[], float]
    result: Callable[[], Floats]


class Trials:
    """Holds a plan with a filled cache, from the first trial until `close`."""

    def __init__(self, graph: Graph, programs: Programs, machine: Machine, memory: int) -> None:
        self._graph, self._programs, self._machine = graph, programs, machine
        self._rehearsal = planning.Rehearsal(graph, programs.groups, MAX_ROWS, memory)
        self._plan: CudaPlan | None = None

    def tunables(self, identity: str) -> list[Tunable]:
        found: dict[Source, Tunable] = {}
        for workload in self._rehearsal.workloads:
            for program, _ in workload.parts(self._programs):
                for kernel, launch in zip(program.kernels, program.defaults, strict=True):
                    if kernel.space and launch.source not in found:
                        found[launch.source] = Tunable(
                            name=f"{launch.source.name} {kernel.label} ({workload.name})",
                            key=tuning_key(identity, launch.source),
                            workload=workload.name,
                            parameters=kernel.space,
                            tolerance=TOLERANCE,
                            bench=partial(self._bench, workload, program, launch.source),
                        )
        return list(found.values())

    def close(self) -> None:
        if self._plan:
            self._plan.close()
            self._plan = None

    def _filled_plan(self) -> CudaPlan:
        if not self._plan:
            self._plan = CudaPlan(self._graph, self._programs, self._machine, {})
            self._rehearsal.fill(self._plan)
        return self._plan

    @contextmanager
    def _bench(
        self, workload: planning.Workload, program: Program, source: Source
    ) -> Iterator[Callable[[Choice], Trial]]:
        plan, gpu, parts = self._filled_plan(), self._machine.gpu, workload.parts(self._programs)
        writer = planning.BatchWriter(plan.pools, MAX_ROWS, self._graph.token_limit, 0)
        gpu.enter()
        gpu.synchronize()
        plan.describe(writer.write(self._rehearsal.spans(workload), parts[0][0].divisions))
        places = [i for i, launch in enumerate(program.defaults) if launch.source == source]
        kernel, rows = program.kernels[places[0]], dict(parts)[program]
        skipped = 0 if program is parts[0][0] else len(parts[0][0].defaults)
        defaults = [
            call for part, count in parts for call in plan.calls(part, part.defaults, count)
        ]
        alone = workload.tokens > 1

        def step_with(choice: Choice) -> list[Call]:
            wanted = places[:1] if alone else places
            launches = [program.write(program.kernels[i], choice) for i in wanted]
            calls = list(defaults)
            for index, call in zip(wanted, plan.calls(program, launches, rows), strict=True):
                calls[skipped + index] = call
            return calls

        def result(calls: Sequence[Call]) -> Floats:
            self._rehearsal.rewind(plan, workload)
            witnesses, found = _witnesses(program, places[0]), []
            for index, call in enumerate(calls[: skipped + max(witnesses) + 1]):
                gpu.launch(call)
                for value in witnesses.get(index - skipped, ()):
                    found.append(np.empty(min(rows, 256) * value.width, np.float32))
                    gpu.download(found[-1], plan.address_of(program, value))
            gpu.synchronize()
            return np.concatenate(found)

        with ExitStack() as graphs:

            def timer(calls: Sequence[Call]) -> Callable[[], float]:
                graphs.callback(gpu.discard, graph := gpu.record(calls))
                return lambda: min(gpu.seconds(partial(gpu.replay, graph)) for _ in range(3))

            if alone:
                others, repeats = 0.0, len(places)
            else:
                whole = timer(defaults)()
                without = [call for i, call in enumerate(defaults) if i - skipped not in places]
                others, repeats = min(timer(without)(), 0.97 * whole), 1

            def compile_trial(choice: Choice) -> Trial:
                self._compile_ahead(program, places[0], choice, kernel.default)
                calls = step_with(choice)
                if not alone:
                    time = timer(calls)
                    return _Trial(lambda: max(time() - others, 1e-7), partial(result, calls))
                own = skipped + places[0]
                time = timer(calls[own : own + 1])

                def seconds() -> float:
                    for call in calls[:own]:  # for its inputs
                        gpu.launch(call)
                    return repeats * time()

                return _Trial(seconds, partial(result, calls))

            yield compile_trial

    def _compile_ahead(self, program: Program, index: int, choice: Choice, default: Choice) -> None:
        kernel, library = program.kernels[index], self._machine.library
        wanted = program.write(kernel, choice).source
        if choice == default or wanted in library:
            return
        near = planning.choices_near(kernel.space, default, choice)
        sources = dict.fromkeys([wanted, *(program.write(kernel, each).source for each in near)])
        library.load([s for s in sources if s not in library][: library.threads], quiet=True)


def _witnesses(program: Program, first: int) -> dict[int, list[Value]]:
    """By kernel, the nearest values in memory that everything kernel `first` writes flows into."""
    witnesses: dict[int, list[Value]] = {}
    unseen: set[Hashable] = set()
    for index in range(first, len(program.kernels)):
        for task in program.kernels[index].tasks:
            if index == first or unseen.intersection(task.reads):
                for place in task.writes:
                    if isinstance(place, Value) and place in program.defaults[index].addresses:
                        witnesses.setdefault(index, []).append(place)
                    else:
                        unseen.add(place)
    return witnesses
