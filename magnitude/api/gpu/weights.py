"""A model's weights on a GPU: what is offered for tuning, and how choices reach an executor."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Generic, Protocol, TypeVar

from attrs import frozen

from magnitude.api.gpu.dummy_batches import DummyBatches, Workload
from magnitude.api.gpu.programs import Program, Programs
from magnitude.graph.graph import Graph
from magnitude.interfaces.backend import KVFormat
from magnitude.interfaces.executor import Executor, Span
from magnitude.interfaces.tuner import Choice, Trial, Tunable
from magnitude.utils.storage import digest
from magnitude.weights.formats import Floats

_TOLERANCE = 0.01
"""Candidates only reorder sums, but that can change how an operand is rounded."""
_Program = TypeVar("_Program", bound=Program)
_Source = TypeVar("_Source", bound=Hashable)
_Executor = TypeVar("_Executor", bound=Executor)


@frozen
class TunableKernel(Generic[_Source]):
    """A kernel that has parameters."""

    source: _Source
    """As it is by default."""
    text: object
    """All of `source` that decides its speed."""
    name: str
    space: Mapping[str, Sequence[int]]


@frozen
class KernelTrial:
    """A `Trial` made of two functions."""

    seconds: Callable[[], float]
    result: Callable[[], Floats]


@frozen
class TrialStep(Generic[_Program, _Executor]):
    """A made-up step on an executor with a filled cache."""

    executor: _Executor
    spans: Sequence[Span]
    parts: Sequence[tuple[_Program, int]]
    """Its body and its tail, and the rows of each."""
    decodes: bool
    rewind: Callable[[], None]
    """Undoes what it did to recurrent state, so that results can be compared."""


class Kernels(Protocol[_Program, _Source, _Executor]):
    """What a backend supplies to `GpuWeights`."""

    def tunable_kernels(self, program: _Program) -> Iterable[TunableKernel[_Source]]: ...

    def compile(
        self, programs: Programs[_Program], chosen: Mapping[_Source, Choice]
    ) -> _Executor: ...

    def bench(
        self, step: TrialStep[_Program, _Executor], program: _Program, source: _Source
    ) -> AbstractContextManager[Callable[[Choice], Trial]]: ...

    def close(self) -> None:
        """Free the weights."""


class GpuWeights(Generic[_Program, _Source, _Executor]):
    """A `DeviceWeights`. From the first trial until the next executor, it holds one with a filled
    cache."""

    def __init__(
        self,
        graph: Graph,
        kernels: Kernels[_Program, _Source, _Executor],
        programs: Callable[[KVFormat], Programs[_Program]],
        identity: str,
    ) -> None:
        """`identity` changes with the device, and with its driver or compiler."""
        self._graph, self._kernels, self._programs = graph, kernels, programs
        self._identity = identity
        self._filled: _Executor | None = None

    def tunables(self, kv: KVFormat, memory: int) -> Sequence[Tunable]:
        self._end_trials()
        programs = self._programs(kv)
        batches = DummyBatches(self._graph, programs.groups, programs.max_rows, memory)
        found: dict[_Source, Tunable] = {}
        for workload in batches.workloads:
            for program, _ in workload.parts(programs):
                bench = partial(self._bench, programs, batches, workload, program)
                for kernel in self._kernels.tunable_kernels(program):
                    if kernel.source not in found:
                        found[kernel.source] = Tunable(
                            name=f"{kernel.name} ({workload.name})",
                            key=digest(self._identity, kernel.text),
                            workload=workload.name,
                            parameters=kernel.space,
                            tolerance=_TOLERANCE,
                            bench=partial(bench, kernel.source),
                        )
        return list(found.values())

    def compile(self, kv: KVFormat, choices: Mapping[str, Choice]) -> Executor:
        self._end_trials()
        programs = self._programs(kv)
        tunable_kernels = {
            o.source: o for program in programs.all for o in self._kernels.tunable_kernels(program)
        }
        keys = {
            source: digest(self._identity, kernel.text)
            for source, kernel in tunable_kernels.items()
        }
        chosen = {source: choices[key] for source, key in keys.items() if key in choices}
        return self._kernels.compile(programs, chosen)

    def close(self) -> None:
        self._end_trials()
        self._kernels.close()

    @contextmanager
    def _bench(
        self,
        programs: Programs[_Program],
        batches: DummyBatches,
        workload: Workload,
        program: _Program,
        source: _Source,
    ) -> Iterator[Callable[[Choice], Trial]]:
        if not (executor := self._filled):
            executor = self._filled = self._kernels.compile(programs, {})
            batches.fill(executor)
        spans, parts = batches.spans(workload), workload.parts(programs)
        rewind = partial(batches.rewind, executor, workload)
        step = TrialStep(executor, spans, parts, workload.tokens == 1, rewind)
        with self._kernels.bench(step, program, source) as compile_trial:
            yield compile_trial

    def _end_trials(self) -> None:
        if self._filled:
            self._filled.close()
            self._filled = None
