"""Offers a model's kernels for tuning."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from attrs import evolve

from magnitude.api import Choice, Floats

from ..gpu import (
    GpuWeights,
    KernelBench,
    Programs,
    TrialStep,
    TunableKernel,
)
from .executor import VulkanExecutor, VulkanModel
from .program import Program, dispatches
from .recording import Call, record, seconds
from .source import Source

_WITNESS_ROWS = 256


class VulkanWeights(GpuWeights[VulkanModel, Program, Source, VulkanExecutor]):
    def tunable_kernels(self, program: Program) -> Iterator[TunableKernel[Source]]:
        for dispatch in dispatches(program.waves):
            if (op := dispatch.grid_op) and op.space:
                source = dispatch.launch.source
                text = source.text, source.constants
                yield TunableKernel(source, text, f"{source.name} {op.label}", op.space)

    def executor(
        self, programs: Programs[Program], choices: Mapping[Source, Choice]
    ) -> VulkanExecutor:
        return VulkanExecutor(self.graph, programs, self.model, choices)

    def bench(
        self, step: TrialStep[Program, VulkanExecutor], program: Program, source: Source
    ) -> KernelBench[Sequence[Call]]:
        executor, model, gpu, parts = step.executor, self.model, self.model.gpu, step.parts
        own = dispatches(program.waves)
        op = next(each.grid_op for each in own if each.grid_op and each.launch.source == source)
        gpu.submit(upload := executor.upload(executor.write_batch(parts[0][0], step.spans), {}))
        gpu.discard(upload)
        gpu.wait()
        depth = step.spans[0].start + len(step.spans[0].tokens)
        everything = dispatches(*(part.waves for part, _ in parts))
        defaults = [c for part, n in parts for c in executor.calls(part, part.waves, n, depth)]
        places = [i for i, each in enumerate(everything) if each.launch.source == source]
        first, rows = places[0], dict(parts)[program]

        def replaced(**fields: Any) -> list[Call]:
            return [evolve(c, **fields) if i in places else c for i, c in enumerate(defaults)]

        def with_choice(choice: Choice) -> list[Call]:
            library, launch = model.library, op.write(choice)
            library.load_candidate(lambda c: op.write(c).source, op.space, choice, model.threads)
            return replaced(pipeline=library[launch.source], blocks=range(launch.blocks(rows)))

        def timer(calls: Sequence[Call]) -> Callable[[], float]:
            step.recordings.callback(gpu.discard, *(recorded := record(gpu, calls)))
            return partial(seconds, gpu, recorded)

        def step_timer(calls: Sequence[Call]) -> Callable[[], float]:
            time = timer(calls)
            return lambda: min(time(), time())

        def kernel_timer(calls: Sequence[Call]) -> Callable[[], float]:
            time = timer([calls[first]])
            return lambda: len(places) * time()

        make_inputs = timer(defaults[:first])
        if not step.decodes:
            make_inputs()

        def result(calls: Sequence[Call]) -> Floats:
            make_inputs()
            timer([calls[first]])()
            nbytes = 4 * op.witness * min(rows, _WITNESS_ROWS)
            return gpu.download(executor.spot_of(program, op.writes[0]), nbytes).view(np.float32)

        without = replaced(blocks=range(0))
        return KernelBench(defaults, without, with_choice, step_timer, kernel_timer, result)
