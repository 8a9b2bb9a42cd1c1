"""Offers a model's kernels for tuning.

Decoding kernels overlap their neighbours, so a candidate is timed in its place in a whole step.
Prefill kernels are long enough to be timed alone.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from magnitude.api import Choice, Floats, Graph, Trial, Value
from magnitude.api.gpu import KernelTrial, Programs, TrialStep, TunableKernel, choices_near

from .driver import Call, Gpu
from .executor import CudaExecutor, CudaModel
from .program import Program
from .source import Source


class Kernels:
    def __init__(self, graph: Graph, model: CudaModel, resources: ExitStack) -> None:
        self._graph, self._model = graph, model
        # Plans hold the model too. A load that fails half way closes nothing, but drops them all.
        self._free = weakref.finalize(model, _free, model.gpu, resources)
        self._free.atexit = False

    def tunable_kernels(self, program: Program) -> Iterator[TunableKernel[Source]]:
        for kernel, launch in zip(program.kernels, program.defaults, strict=True):
            if kernel.space:
                name = f"{launch.source.name} {kernel.label}"
                yield TunableKernel(launch.source, launch.source.text, name, kernel.space)

    def compile(self, programs: Programs[Program], chosen: Mapping[Source, Choice]) -> CudaExecutor:
        return CudaExecutor(self._graph, programs, self._model, chosen)

    def close(self) -> None:
        self._free()

    @contextmanager
    def bench(
        self, step: TrialStep[Program, CudaExecutor], program: Program, source: Source
    ) -> Iterator[Callable[[Choice], Trial]]:
        executor, gpu, parts = step.executor, self._model.gpu, step.parts
        gpu.enter()
        gpu.synchronize()
        executor.upload_batch(executor.write_batch(parts[0][0], step.spans))
        places = [i for i, launch in enumerate(program.defaults) if launch.source == source]
        kernel, rows = program.kernels[places[0]], dict(parts)[program]
        skipped = 0 if program is parts[0][0] else len(parts[0][0].defaults)
        defaults = [
            call for part, count in parts for call in executor.calls(part, part.defaults, count)
        ]
        alone = not step.decodes

        def step_with(choice: Choice) -> list[Call]:
            wanted = places[:1] if alone else places
            launches = [program.write(program.kernels[i], choice) for i in wanted]
            calls = list(defaults)
            for index, call in zip(wanted, executor.calls(program, launches, rows), strict=True):
                calls[skipped + index] = call
            return calls

        def result(calls: Sequence[Call]) -> Floats:
            step.rewind()
            witnesses, found = _witnesses(program, places[0]), []
            for index, call in enumerate(calls[: skipped + max(witnesses) + 1]):
                gpu.launch(call)
                for value in witnesses.get(index - skipped, ()):
                    found.append(np.empty(min(rows, 256) * value.width, np.float32))
                    gpu.download(found[-1], executor.address_of(program, value))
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
                    return KernelTrial(lambda: max(time() - others, 1e-7), partial(result, calls))
                own = skipped + places[0]
                time = timer(calls[own : own + 1])

                def seconds() -> float:
                    for call in calls[:own]:  # for its inputs
                        gpu.launch(call)
                    return repeats * time()

                return KernelTrial(seconds, partial(result, calls))

            yield compile_trial

    def _compile_ahead(self, program: Program, index: int, choice: Choice, default: Choice) -> None:
        kernel, library = program.kernels[index], self._model.library
        wanted = program.write(kernel, choice).source
        if choice == default or wanted in library:
            return
        near = choices_near(kernel.space, default, choice)
        sources = dict.fromkeys([wanted, *(program.write(kernel, each).source for each in near)])
        library.load([s for s in sources if s not in library][: library.threads], quiet=True)


def _witnesses(program: Program, first: int) -> dict[int, list[Value]]:
    """By kernel, the nearest values in memory that everything kernel `first` writes flows into."""
    witnesses: dict[int, list[Value]] = {}
    unseen: set[Hashable] = set()
    for index in range(first, len(program.kernels)):
        for op in program.kernels[index].ops:
            if index == first or unseen.intersection(op.reads):
                for place in op.writes:
                    if isinstance(place, Value) and place in program.defaults[index].addresses:
                        witnesses.setdefault(index, []).append(place)
                    else:
                        unseen.add(place)
    return witnesses


def _free(gpu: Gpu, resources: ExitStack) -> None:
    gpu.enter()
    resources.close()
