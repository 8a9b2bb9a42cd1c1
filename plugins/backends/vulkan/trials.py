"""Offers a model's kernels for tuning.

Decoding kernels run beside their neighbours, so a candidate is timed in its place in a whole step.
Prefill kernels are long enough to be timed alone.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
from attrs import evolve

from magnitude.api import Choice, Floats, Graph, Trial
from magnitude.api.gpu import KernelTrial, Programs, TrialStep, TunableKernel, choices_near

from .commands import Memory
from .executor import VulkanExecutor, VulkanModel
from .lowering.context import GridOp
from .program import Program, dispatches
from .recording import Call, record, seconds
from .source import Source

_WITNESS_ROWS = 256


class Kernels:
    def __init__(self, graph: Graph, model: VulkanModel, blocks: Sequence[Memory]) -> None:
        self._graph, self._model = graph, model
        # Plans hold the model too. A load that fails half way closes nothing, but drops them all.
        self._free = weakref.finalize(model, model.gpu.free, *blocks)
        self._free.atexit = False

    def tunable_kernels(self, program: Program) -> Iterator[TunableKernel[Source]]:
        for dispatch in dispatches(program.waves):
            if (grid_op := dispatch.grid_op) and grid_op.space:
                source = dispatch.launch.source
                text = source.text, source.constants
                yield TunableKernel(source, text, f"{source.name} {grid_op.label}", grid_op.space)

    def compile(
        self, programs: Programs[Program], chosen: Mapping[Source, Choice]
    ) -> VulkanExecutor:
        return VulkanExecutor(self._graph, programs, self._model, chosen)

    def close(self) -> None:
        self._free()

    @contextmanager
    def bench(
        self, step: TrialStep[Program, VulkanExecutor], program: Program, source: Source
    ) -> Iterator[Callable[[Choice], Trial]]:
        executor, gpu, parts, spans = (
            step.executor,
            self._model.gpu,
            step.parts,
            step.spans,
        )
        grid_op = next(
            d.grid_op for d in dispatches(program.waves) if d.grid_op and d.launch.source == source
        )
        gpu.submit(upload := executor.upload(executor.write_batch(parts[0][0], spans), {}))
        gpu.discard(upload)
        gpu.wait()
        depth = spans[0].start + len(spans[0].tokens)
        everything = dispatches(*(part.waves for part, _ in parts))
        defaults = [
            c for part, rows in parts for c in executor.calls(part, part.waves, rows, depth)
        ]
        places = [i for i, each in enumerate(everything) if each.launch.source == source]
        first, rows, alone = places[0], dict(parts)[program], not step.decodes

        def step_with(choice: Choice) -> list[Call]:
            launch, calls = grid_op.write(choice), list(defaults)
            pipeline, blocks = self._model.library[launch.source], range(launch.blocks(rows))
            for index in places:
                calls[index] = evolve(calls[index], pipeline=pipeline, blocks=blocks)
            return calls

        with ExitStack() as recordings:

            def timer(calls: Sequence[Call]) -> Callable[[], float]:
                recordings.callback(gpu.discard, *(recorded := record(gpu, calls)))
                return partial(seconds, gpu, recorded)

            prepare = timer(defaults[:first])

            def result(own: Callable[[], float]) -> Floats:
                step.rewind()
                prepare()
                own()
                nbytes = 4 * grid_op.witness * min(rows, _WITNESS_ROWS)
                return gpu.download(executor.spot_of(program, grid_op.writes[0]), nbytes).view(
                    np.float32
                )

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
                self._compile_ahead(grid_op, choice)
                calls = step_with(choice)
                own = timer(calls[first : first + 1])
                if alone:
                    return KernelTrial(lambda: len(places) * own(), partial(result, own))
                whole = timer(calls)
                return KernelTrial(lambda: max(_best(whole) - others, 1e-7), partial(result, own))

            yield compile_trial

    def _compile_ahead(self, grid_op: GridOp, choice: Choice) -> None:
        library, threads = self._model.library, self._model.threads
        if grid_op.write(choice).source not in library:
            near = choice, *choices_near(grid_op.space, choice, grid_op.default)
            sources = dict.fromkeys(grid_op.write(each).source for each in near)
            library.load([s for s in sources if s not in library][:threads], threads, quiet=True)


def _best(time: Callable[[], float]) -> float:
    return min(time(), time())
