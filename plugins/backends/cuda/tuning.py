"""Offers a model's kernels for tuning."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from magnitude.api import Choice, Floats, Value

from ..gpu import (
    GpuWeights,
    KernelBench,
    Programs,
    TrialStep,
    TunableKernel,
)
from .byte_exact import byte_exact_calls
from .driver import Call
from .executor import CudaExecutor, CudaModel
from .program import Program
from .source import Source


class CudaWeights(GpuWeights[CudaModel, Program, Source, CudaExecutor]):
    def tunable_kernels(self, program: Program) -> Iterator[TunableKernel[Source]]:
        for kernel, launch in zip(program.kernels, program.defaults, strict=True):
            if kernel.space:
                name = f"{launch.source.name} {kernel.label}"
                yield TunableKernel(launch.source, launch.source.text, name, kernel.space)

    def executor(
        self, programs: Programs[Program], choices: Mapping[Source, Choice]
    ) -> CudaExecutor:
        return CudaExecutor(self.graph, programs, self.model, choices)

    def bench(
        self, step: TrialStep[Program, CudaExecutor], program: Program, source: Source
    ) -> KernelBench[Sequence[Call]]:
        executor, model, gpu, parts = step.executor, self.model, self.model.gpu, step.parts
        gpu.enter()
        gpu.synchronize()
        executor.upload_batch(executor.write_batch(parts[0][0], step.spans))
        places = [i for i, launch in enumerate(program.defaults) if launch.source == source]
        kernel, rows = program.kernels[places[0]], dict(parts)[program]
        skipped = 0 if program is parts[0][0] else len(parts[0][0].defaults)
        defaults = [c for part, count in parts for c in executor.calls(part, part.defaults, count)]
        roundings = list(byte_exact_calls(model.library, executor, program, kernel, rows))

        def source_for(choice: Choice) -> Source:
            return program.write(kernel, choice).source

        def with_choice(choice: Choice) -> list[Call]:
            model.library.load_candidate(source_for, kernel.space, choice, model.threads)
            wanted, calls = places if step.decodes else places[:1], list(defaults)
            launches = [program.write(program.kernels[i], choice) for i in wanted]
            for index, call in zip(wanted, executor.calls(program, launches, rows), strict=True):
                calls[skipped + index] = call
            return calls

        def step_timer(calls: Sequence[Call]) -> Callable[[], float]:
            step.recordings.callback(gpu.discard, graph := gpu.record(calls))
            return lambda: min(gpu.seconds(partial(gpu.replay, graph)) for _ in range(3))

        def kernel_timer(calls: Sequence[Call]) -> Callable[[], float]:
            own = skipped + places[0]
            time = step_timer(calls[own : own + 1])

            def seconds() -> float:
                for call in calls[:own]:  # These make its inputs.
                    gpu.launch(call)
                return len(places) * time()

            return seconds

        def result(calls: Sequence[Call]) -> Floats:
            witnesses, found = _witnesses(program, places[0]), []
            for index, call in enumerate(calls[: skipped + max(witnesses) + 1]):
                for each in (*roundings, call) if index == skipped + places[0] else (call,):
                    gpu.launch(each)
                for value in witnesses.get(index - skipped, ()):
                    found.append(np.empty(min(rows, 256) * value.width, np.float32))
                    gpu.download(found[-1], executor.address_of(program, value))
            gpu.synchronize()
            return np.concatenate(found)

        without = [call for i, call in enumerate(defaults) if i - skipped not in places]
        return KernelBench(defaults, without, with_choice, step_timer, kernel_timer, result)


def _witnesses(program: Program, first: int) -> dict[int, list[Value]]:
    """The nearest values in memory that all of kernel `first`'s results flow into, by kernel."""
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
