"""A model's weights on a GPU: their lifetime, and the tuning of their kernels."""

import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from attrs import frozen

from magnitude.api import (
    Choice,
    Floats,
    Graph,
    KernelCall,
    KVFormat,
    Probe,
    Span,
    Trial,
    Tunable,
    Value,
    digest,
)

from .dummy_batches import DummyBatches, Workload
from .executor import GpuExecutor, GpuStep
from .kernel_ops import Space
from .library import KernelLibrary
from .offloading.cache import ExpertCache
from .programs import GpuProgram, Programs

PROVEN = re.compile(r"NVIDIA H[12]00( [A-Z0-9]\S*)*|llvmpipe .*")
"""The devices that the tests have passed on. One that imitates another chip is not."""
WITNESS_ROWS = 256
"""So many of a candidate's rows are compared with the default's."""
_TOLERANCE = 0.01
"""Candidates only reorder sums, but that can change how an operand is rounded."""
_LEAST_SHARE = 0.001
"""What a kernel adds to a step can be measured as nothing, or less."""
_REPEATED_SECONDS, _MOST_REPEATS = 0.025, 8
_Program = TypeVar("_Program", bound=GpuProgram)
_Source = TypeVar("_Source", bound=Hashable)
_Executor = TypeVar("_Executor", bound=GpuExecutor[Any])
_Calls = TypeVar("_Calls")


class _Named(Protocol):
    name: str


class _OnGpu(Protocol):
    @property
    def gpu(self) -> _Named: ...

    @property
    def library(self) -> KernelLibrary[Any]: ...

    @property
    def threads(self) -> int: ...

    @property
    def expert_cache(self) -> ExpertCache | None: ...


_Model = TypeVar("_Model", bound=_OnGpu)


@frozen
class TunableKernel(Generic[_Source]):
    source: _Source
    """The kernel's source with the default of each parameter."""
    text: object
    """The parts of `source` that decide its speed."""
    name: str
    space: Space
    sources_for: Callable[[Choice], Sequence[_Source]]
    """All that a candidate has to compile."""


@frozen
class TrialStep(Generic[_Program, _Executor]):
    """A dummy batch on an executor with a filled cache."""

    executor: _Executor
    spans: Sequence[Span]
    parts: Sequence[tuple[_Program, int]]
    """The step's body and its tail, and the rows of each."""
    decodes: bool
    recordings: ExitStack
    """Frees what was recorded for one kernel's trials, after the last of them."""


@frozen
class KernelBench(Generic[_Calls]):
    """How a backend times and checks one kernel in a `TrialStep`, which is a list of calls."""

    without: _Calls
    """The step with every call of the kernel left out."""
    with_choice: Callable[[Choice], _Calls]
    step_timer: Callable[[_Calls], Callable[[], float]]
    kernel_timer: Callable[[_Calls], Callable[[], float]]
    """Times the kernel's first call alone, multiplied by the number of its calls."""
    result: Callable[[_Calls], Floats]
    """Runs the step far enough to show whether the kernel is right. It first erases what the
    kernel writes, or one that skips some of that would pass on an earlier candidate's results."""


@frozen
class _KernelTrial:
    seconds: Callable[[], float]
    result: Callable[[], Floats]


def _fastest(time: Callable[[], float]) -> Callable[[], float]:
    """A kernel is a small part of a step, which other programs, such as the desktop, can only make
    longer. So a short step is repeated until its two fastest runs agree."""

    def seconds() -> float:
        runs = [time()]
        while sum(runs) < _REPEATED_SECONDS and len(runs) < _MOST_REPEATS:
            runs = sorted([*runs, time()])
            if runs[1] < 1.003 * runs[0]:
                break
        return runs[0]

    return seconds


class _Others:
    """The time of a step without one of its kernels."""

    def __init__(self, time: Callable[[], float]) -> None:
        self._time, self._seconds = time, min(time(), time())

    def added_by(self, time_step: Callable[[], float]) -> float:
        if (whole := time_step()) < self._seconds:  # The GPU's clock has risen since.
            self._seconds = min(self._seconds, self._time())
            whole = time_step()
        return max(whole - self._seconds, _LEAST_SHARE * whole)


class GpuWeights(ABC, Generic[_Model, _Program, _Source, _Executor]):
    """The `DeviceWeights` of a GPU. From the first trial until they are released, it holds an
    executor with a filled cache. A candidate runs among the kernels that were last compiled."""

    def __init__(
        self,
        graph: Graph,
        model: _Model,
        resources: ExitStack,
        programs: Callable[[Graph, KVFormat], Programs[_Program]],
        identity: str,
    ) -> None:
        """Takes over `resources`, which free the memory of `model`. `identity` changes with the
        device, and with its driver or compiler."""
        self.graph, self.model = graph, model
        self._programs, self._identity = programs, identity
        self._filled: _Executor | None = None
        self._chosen: Mapping[_Source, Choice] = {}
        # Executors hold the model too. A load that fails half way closes nothing, but drops them.
        self._free = weakref.finalize(model, resources.pop_all().close)
        self._free.atexit = False

    @abstractmethod
    def tunable_kernels(self, program: _Program) -> Iterable[TunableKernel[_Source]]: ...

    @abstractmethod
    def executor(
        self, programs: Programs[_Program], choices: Mapping[_Source, Choice]
    ) -> _Executor:
        """`choices` is keyed by the source that a kernel has by default."""

    @abstractmethod
    def bench(
        self, step: TrialStep[_Program, _Executor], program: _Program, source: _Source
    ) -> KernelBench[Any]: ...

    @abstractmethod
    def kernel_calls(self, program: _Program) -> Iterable[KernelCall]:
        """Each one's key comes from `key_of`."""

    @abstractmethod
    def trace(
        self, executor: _Executor, step: GpuStep[_Program], wanted: Collection[Value]
    ) -> Iterable[tuple[Value, Floats]]:
        """Runs the step, and reads each wanted result before its memory is used again."""

    def key_of(self, text: object) -> str:
        return digest(self._identity, text)

    def probes(self, kv: KVFormat) -> Sequence[Probe]:
        programs, name = self._programs(self.graph, kv), self.model.gpu.name

        def calls(rows: int, outputs: int) -> list[KernelCall]:
            parts = programs.body(rows), programs.tail(outputs)
            return [call for program in parts for call in self.kernel_calls(program)]

        def trace(
            executor: _Executor, span: Span, wanted: Collection[Value]
        ) -> dict[Value, Floats]:
            step = executor.prepare(self.graph, programs, [span], download=False)
            rows = {False: len(span.tokens), True: span.outputs}
            with cache.without_cpu() if (cache := self.model.expert_cache) else nullcontext():
                return {v: got[: rows[v.selected]] for v, got in self.trace(executor, step, wanted)}

        probe = Probe(
            graph=self.graph,
            device=name,
            proven=bool(PROVEN.fullmatch(name)),
            max_rows=programs.max_rows,
            calls=calls,
            compile=partial(self.compile, kv),
            trace=trace,
        )
        return [probe]

    def tunables(self, kv: KVFormat, memory: int) -> Sequence[Tunable]:
        self._end_trials()
        programs = self._programs(self.graph, kv)
        batches = DummyBatches(self.graph, programs.groups, programs.max_rows, memory)
        found: dict[_Source, Tunable] = {}
        for workload in batches.workloads:
            for program, _ in workload.parts(programs):
                trials = partial(self._trials, programs, batches, workload, program)
                for kernel in self.tunable_kernels(program):
                    if kernel.source not in found:
                        found[kernel.source] = Tunable(
                            name=f"{kernel.name} ({workload.name})",
                            key=self.key_of(kernel.text),
                            workload=workload.name,
                            parameters=kernel.space,
                            tolerance=_TOLERANCE,
                            bench=partial(trials, kernel.source),
                            compile=partial(self._prepare, kernel),
                            compilers=self.model.threads,
                            release=self._end_trials,
                        )
        return list(found.values())

    def compile(self, kv: KVFormat, choices: Mapping[str, Choice]) -> _Executor:
        self._end_trials()
        programs = self._programs(self.graph, kv)
        texts = {k.source: k.text for each in programs.all for k in self.tunable_kernels(each)}
        sources = {self.key_of(text): source for source, text in texts.items()}
        self._chosen = {source: choices[key] for key, source in sources.items() if key in choices}
        executor = self.executor(programs, self._chosen)
        executor.tunable_sources = sources
        return executor

    def close(self) -> None:
        self._end_trials()
        self._free()

    def _prepare(self, kernel: TunableKernel[_Source], choice: Choice) -> Hashable:
        for source in (sources := tuple(kernel.sources_for(choice))):
            self.model.library.prepare(source)
        return sources

    @contextmanager
    def _trials(
        self,
        programs: Programs[_Program],
        batches: DummyBatches,
        workload: Workload,
        program: _Program,
        source: _Source,
    ) -> Iterator[Callable[[Choice], Trial]]:
        """Decoding kernels run beside their neighbours, so a candidate is timed by what it adds to
        a whole step. Prefill kernels are long enough to be timed alone."""
        if not (executor := self._filled):
            executor = self._filled = self.executor(programs, self._chosen)
            batches.fill(executor)
        if self.model.expert_cache:
            self.model.expert_cache.reset()
        spans, parts = batches.spans(workload), workload.parts(programs)
        with ExitStack() as recordings:
            step = TrialStep(executor, spans, parts, workload.decodes, recordings)
            bench = self.bench(step, program, source)
            others = _Others(_fastest(bench.step_timer(bench.without))) if step.decodes else None

            def result(calls: object) -> Floats:
                batches.rewind(executor, workload)
                return bench.result(calls)

            def compile_trial(choice: Choice) -> Trial:
                calls = bench.with_choice(choice)
                if others:
                    time = partial(others.added_by, _fastest(bench.step_timer(calls)))
                    return _KernelTrial(time, partial(result, calls))
                return _KernelTrial(bench.kernel_timer(calls), partial(result, calls))

            yield compile_trial

    def _end_trials(self) -> None:
        if self._filled:
            self._filled.close()
            self._filled = None
