"""Offers a model's kernels for tuning.

Decoding kernels run beside their neighbours, so a candidate is timed in its place in a whole step.
Prefill kernels are long enough to be timed alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
from attrs import evolve, frozen

from magnitude.api import Choice, Floats, Graph, Trial, Tunable, digest, planning

from .lowering.task import Job
from .plan import Machine, VulkanPlan
from .program import Program, Programs, dispatches
from .recording import Call, record, seconds
from .source import Source

TOLERANCE = 0.01
"""Candidates only reorder sums."""
_WITNESS_ROWS = 256


@frozen
class _Trial:
    seconds: Callable[[], float]
    result: Callable[[], Floats]


def tuning_key(identity: str, default: Source) -> str:
    return digest(identity, default.text, default.constants)


class Trials:
    """Holds a plan with a filled cache, from the first trial until `close`."""

    def __init__(self, graph: Graph, programs: Programs, machine: Machine, memory: int) -> None:
        self._graph, self._programs, self._machine = graph, programs, machine
        self._rehearsal = planning.Rehearsal(
            graph, programs.groups, machine.gpu.chip.max_rows, memory
        )
        self._plan: VulkanPlan | None = None

    def tunables(self, identity: str) -> list[Tunable]:
        found: dict[Source, Tunable] = {}
        for workload in self._rehearsal.workloads:
            for program, _ in workload.parts(self._programs):
                for dispatch in dispatches(program.waves):
                    job, source = dispatch.job, dispatch.launch.source
                    if job and job.space and source not in found:
                        found[source] = Tunable(
                            name=f"{source.name} {job.label} ({workload.name})",
                            key=tuning_key(identity, source),
                            workload=workload.name,
                            parameters=job.space,
                            tolerance=TOLERANCE,
                            bench=partial(self._bench, workload, program, job, source),
                        )
        return list(found.values())

    def close(self) -> None:
        if self._plan:
            self._plan.close()
            self._plan = None

    def _filled_plan(self) -> VulkanPlan:
        if not self._plan:
            self._plan = VulkanPlan(self._graph, self._programs, self._machine, {})
            self._rehearsal.fill(self._plan)
        return self._plan

    @contextmanager
    def _bench(
        self, workload: planning.Workload, program: Program, job: Job, source: Source
    ) -> Iterator[Callable[[Choice], Trial]]:
        plan, gpu, parts = self._filled_plan(), self._machine.gpu, workload.parts(self._programs)
        spans = self._rehearsal.spans(workload)
        gpu.submit(upload := plan.describe(parts[0][0], spans, ()))
        gpu.discard(upload)
        gpu.wait()
        depth = spans[0].start + workload.tokens
        everything = dispatches(*(part.waves for part, _ in parts))
        defaults = [c for part, rows in parts for c in plan.calls(part, part.waves, rows, depth)]
        places = [i for i, each in enumerate(everything) if each.launch.source == source]
        first, rows, alone = places[0], dict(parts)[program], workload.tokens > 1

        def step_with(choice: Choice) -> list[Call]:
            launch, calls = job.write(choice), list(defaults)
            pipeline, blocks = self._machine.library[launch.source], range(launch.blocks(rows))
            for index in places:
                calls[index] = evolve(calls[index], pipeline=pipeline, blocks=blocks)
            return calls

        with ExitStack() as recordings:

            def timer(calls: Sequence[Call]) -> Callable[[], float]:
                recordings.callback(gpu.discard, *(recorded := record(gpu, calls)))
                return partial(seconds, gpu, recorded)

            prepare = timer(defaults[:first])

            def result(own: Callable[[], float]) -> Floats:
                self._rehearsal.rewind(plan, workload)
                prepare()
                own()
                nbytes = 4 * job.witness * min(rows, _WITNESS_ROWS)
                return gpu.download(plan.spot_of(program, job.writes[0]), nbytes).view(np.float32)

            if alone:
                prepare()
                others = 0.0
            else:
                without = [
                    evolve(call, blocks=range(0)) if index in places else call
                    for index, call in enumerate(defaults)
                ]
                others = min(_best(timer(without)), 0.97 * _best(timer(defaults)))

            def compile_trial(choice: Choice) -> Trial:
                self._compile_ahead(job, choice)
                calls = step_with(choice)
                own = timer(calls[first : first + 1])
                if alone:
                    return _Trial(lambda: len(places) * own(), partial(result, own))
                whole = timer(calls)
                return _Trial(lambda: max(_best(whole) - others, 1e-7), partial(result, own))

            yield compile_trial

    def _compile_ahead(self, job: Job, choice: Choice) -> None:
        library, threads = self._machine.library, self._machine.threads
        if job.write(choice).source not in library:
            near = choice, *planning.choices_near(job.space, choice, job.default)
            sources = dict.fromkeys(job.write(each).source for each in near)
            library.load([s for s in sources if s not in library][:threads], threads, quiet=True)


def _best(time: Callable[[], float]) -> float:
    return min(time(), time())
