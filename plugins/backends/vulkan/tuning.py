"""Offers a model's kernels for tuning."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from attrs import evolve

from magnitude.api import Choice, Floats, KernelCall, RecurrentState, Value

from ..gpu import (
    WITNESS_ROWS,
    GpuStep,
    GpuWeights,
    KernelBench,
    Programs,
    TrialStep,
    TunableKernel,
)
from .executor import VulkanExecutor, VulkanModel
from .lowering.context import KernelOp, VulkanGridOp
from .program import Dispatch, Program, dispatches
from .recording import Call, record, seconds
from .source import Source


class VulkanWeights(GpuWeights[VulkanModel, Program, Source, VulkanExecutor]):
    def tunable_kernels(self, program: Program) -> Iterator[TunableKernel[Source]]:
        for dispatch in dispatches(program.waves):
            if (op := dispatch.grid_op) and op.space:
                source = dispatch.launch.source
                text, name = (source.text, source.constants), f"{source.name} {op.label}"
                yield TunableKernel(source, text, name, op.space, partial(_sources_for, op))

    def executor(
        self, programs: Programs[Program], choices: Mapping[Source, Choice]
    ) -> VulkanExecutor:
        return VulkanExecutor(self.graph, programs, self.model, choices)

    def kernel_calls(self, program: Program) -> Iterator[KernelCall]:
        for dispatch in dispatches(program.waves):
            source, grid_op = dispatch.launch.source, dispatch.grid_op
            yield KernelCall(
                name=f"{source.name} {grid_op.label if grid_op else ''}".strip(),
                key=self.key_of((source.text, source.constants)),
                parameters=grid_op.space if grid_op else {},
                reads=[place for op in _ops(dispatch) for place in op.reads],
                writes=[place for op in _ops(dispatch) for place in op.writes],
                results=_results(dispatch),
            )

    def trace(
        self, executor: VulkanExecutor, step: GpuStep[Program], wanted: Collection[Value]
    ) -> Iterator[tuple[Value, Floats]]:
        gpu = self.model.gpu
        gpu.submit(upload := executor.upload(step.batch, step.inputs))
        gpu.discard(upload)
        for program, rows in step.parts:
            launched = 0
            for wave in executor.waves[program]:
                executor.exchange(program.cuts.get(launched), step)
                launched += len(wave)
                calls = executor.calls(program, [wave], rows, step.depth)
                for commands in record(gpu, calls, for_host=True):
                    gpu.submit(commands)
                    gpu.discard(commands)
                for value in (v for dispatch in wave for v in _results(dispatch) if v in wanted):
                    raw = gpu.download(executor.spot_of(program, value), 4 * rows * value.width)
                    yield value, raw.view(np.float32).reshape(rows, -1)
        gpu.wait()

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
        defaults = [c for p, n in parts for c in executor.calls(p, executor.waves[p], n, depth)]
        places = [i for i, each in enumerate(everything) if each.launch.source == source]
        first, rows = places[0], dict(parts)[program]

        def replaced(**fields: Any) -> list[Call]:
            """The kernels of a wave run at once, so a slow one hides the others' gains. A decoding
            step is therefore followed by the kernel's calls alone."""
            calls = [evolve(c, **fields) if i in places else c for i, c in enumerate(defaults)]
            return calls + [evolve(calls[i], waits=True) for i in places if step.decodes]

        def with_choice(choice: Choice) -> list[Call]:
            library, launch = model.library, op.write(choice)
            return replaced(pipeline=library[launch.source], blocks=range(launch.blocks(rows)))

        def timer(calls: Sequence[Call]) -> Callable[[], float]:
            step.recordings.callback(gpu.discard, *(recorded := record(gpu, calls)))
            return partial(seconds, gpu, recorded)

        def kernel_timer(calls: Sequence[Call]) -> Callable[[], float]:
            time = timer([calls[first]])
            return lambda: len(places) * time()

        make_inputs = timer(defaults[:first])
        if not step.decodes:
            make_inputs()

        witness = executor.spot_of(program, op.writes[0])
        nbytes = 4 * op.witness * min(rows, WITNESS_ROWS)

        def output(call: Call) -> Floats:
            timer([call])()
            return gpu.download(witness, nbytes).view(np.float32)

        def result(calls: Sequence[Call]) -> Floats:
            """A recurrence runs twice, since only a later step shows the state that it left."""
            gpu.upload(witness, np.zeros(nbytes, np.uint8))
            make_inputs()
            recurs = any(isinstance(place, RecurrentState) for place in op.writes)
            return np.concatenate([output(calls[first]) for _ in range(1 + recurs)])

        without = replaced(blocks=range(0))
        return KernelBench(without, with_choice, timer, kernel_timer, result)


def _ops(dispatch: Dispatch) -> Sequence[KernelOp]:
    return [dispatch.grid_op] if dispatch.grid_op else dispatch.row_ops


def _results(dispatch: Dispatch) -> list[Value]:
    written = (place for op in _ops(dispatch) for place in op.writes)
    return [p for p in written if isinstance(p, Value) and p in dispatch.launch.addresses]


def _sources_for(op: VulkanGridOp, choice: Choice) -> list[Source]:
    return [op.write(choice).source]
