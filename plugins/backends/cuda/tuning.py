"""Offers a model's kernels for tuning."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from magnitude.api import Choice, Floats, KernelCall, Recurrent, Span, Value

from ..gpu import (
    WITNESS_ROWS,
    Buffer,
    GpuStep,
    GpuWeights,
    KernelBench,
    Programs,
    TrialStep,
    TunableKernel,
)
from .byte_exact import byte_exact_calls
from .driver import Call
from .executor import CudaExecutor, CudaModel
from .program import Kernel, Program
from .source import Launch, Source
from .triton_ops.op import TritonSource


class CudaWeights(GpuWeights[CudaModel, Program, Source, CudaExecutor]):
    def tunable_kernels(self, program: Program) -> Iterator[TunableKernel[Source]]:
        for kernel, launch in zip(program.kernels, program.defaults, strict=True):
            if kernel.space:
                name = f"{launch.source.name} {kernel.label}"
                sources = partial(_sources_for, program, kernel)
                yield TunableKernel(launch.source, launch.source.text, name, kernel.space, sources)

    def executor(
        self, programs: Programs[Program], choices: Mapping[Source, Choice]
    ) -> CudaExecutor:
        usable = {
            source: choice
            for source, choice in choices.items()
            if not isinstance(source, TritonSource) or source.op.still_takes(choice)
        }
        return CudaExecutor(self.graph, programs, self.model, usable)

    def kernel_calls(self, program: Program) -> Iterator[KernelCall]:
        for kernel, launch in zip(program.kernels, program.defaults, strict=True):
            source = launch.source
            yield KernelCall(
                name=f"{source.name} {kernel.label}".strip(),
                key=self.key_of(source.text),
                parameters=kernel.space,
                reads=[place for op in kernel.ops for place in op.reads],
                writes=[place for op in kernel.ops for place in op.writes],
                results=_results(kernel, launch),
                withdraw=source.op.withdraw if isinstance(source, TritonSource) else None,
            )

    def trace(
        self, executor: CudaExecutor, step: GpuStep[Program], wanted: Collection[Value]
    ) -> list[tuple[Value, Floats]]:
        gpu, found = self.model.gpu, []
        executor.upload_step(step)
        for program, rows in step.parts:
            calls = executor.calls(program, launches := executor.launches[program], rows)
            for index, (kernel, launch) in enumerate(zip(program.kernels, launches, strict=True)):
                executor.exchange(program.cuts.get(index), step)
                gpu.launch(calls[index])
                for value in filter(wanted.__contains__, _results(kernel, launch)):
                    found.append((value, floats := np.empty((rows, value.width), np.float32)))
                    gpu.download(floats, executor.address_of(program, value))
        gpu.synchronize()
        return found

    def bench(
        self, step: TrialStep[Program, CudaExecutor], program: Program, source: Source
    ) -> KernelBench[Sequence[Call]]:
        executor, gpu, parts = step.executor, self.model.gpu, step.parts
        gpu.enter()
        gpu.synchronize()
        executor.upload_batch(executor.write_batch(parts[0][0], step.spans))
        places = [i for i, launch in enumerate(program.defaults) if launch.source == source]
        kernel, rows = program.kernels[places[0]], dict(parts)[program]
        skipped = 0 if program is parts[0][0] else len(parts[0][0].defaults)
        defaults = [c for p, n in parts for c in executor.calls(p, executor.launches[p], n)]
        roundings = list(byte_exact_calls(self.model.library, executor, program, kernel, rows))
        compared = min(rows, WITNESS_ROWS)
        written = [
            (place, place.nbytes if isinstance(place, Buffer) else 4 * compared * place.width)
            for op in kernel.ops
            for place in op.writes
            if isinstance(place, Buffer | Value) and place in program.defaults[places[0]].addresses
        ]
        has_inputs = False
        """Whether the calls before the kernel have run, and no later one since."""

        def with_choice(choice: Choice) -> list[Call]:
            wanted, calls = places if step.decodes else places[:1], list(defaults)
            launches = [program.write(program.kernels[i], choice) for i in wanted]
            for index, call in zip(wanted, executor.calls(program, launches, rows), strict=True):
                calls[skipped + index] = call
            return calls

        def step_timer(calls: Sequence[Call]) -> Callable[[], float]:
            step.recordings.callback(gpu.discard, graph := gpu.record(calls))
            return partial(gpu.seconds, partial(gpu.replay, graph))

        def kernel_timer(calls: Sequence[Call]) -> Callable[[], float]:
            own = skipped + places[0]
            time = step_timer(calls[own : own + 1])

            def seconds() -> float:
                nonlocal has_inputs
                for call in () if has_inputs else calls[:own]:
                    gpu.launch(call)
                has_inputs = True
                return len(places) * min(time(), time())

            return seconds

        def output(calls: Sequence[Call]) -> Floats:
            nonlocal has_inputs
            witnesses, found, has_inputs = _witnesses(program, places[0]), [], False
            for place, nbytes in written:
                gpu.upload(executor.address_of(program, place), np.zeros(nbytes, np.uint8))
            for index, call in enumerate(calls[: skipped + max(witnesses) + 1]):
                for each in (*roundings, call) if index == skipped + places[0] else (call,):
                    gpu.launch(each)
                for value in witnesses.get(index - skipped, ()):
                    found.append(np.empty(compared * value.width, np.float32))
                    gpu.download(found[-1], executor.address_of(program, value))
            gpu.synchronize()
            return np.concatenate(found)

        def result(calls: Sequence[Call]) -> Floats:
            """A body with recurrences runs twice, since only a later step shows their state."""
            first = output(calls)
            if skipped or not any(isinstance(pool.retention, Recurrent) for pool in executor.pools):
                return first
            _accept_drafts(executor, step.spans)
            return np.concatenate([first, output(calls)])

        without = [call for i, call in enumerate(defaults) if i - skipped not in places]
        return KernelBench(without, with_choice, step_timer, kernel_timer, result)


def _accept_drafts(executor: CudaExecutor, spans: Sequence[Span]) -> None:
    """The next step then starts from the state after each span's last token."""
    for span in spans:
        for pool, table in zip(executor.pools, span.tables, strict=True):
            if span.speculative and isinstance(pool.retention, Recurrent):
                pool.copy(table.pages[span.speculative], table.pages[0])


def _results(kernel: Kernel, launch: Launch) -> list[Value]:
    written = (place for op in kernel.ops for place in op.writes)
    return [place for place in written if isinstance(place, Value) and place in launch.addresses]


def _sources_for(program: Program, kernel: Kernel, choice: Choice) -> list[Source]:
    return [program.write(kernel, choice).source]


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
