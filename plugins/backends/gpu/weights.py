"""A model's weights on a GPU: their lifetime, and the tuning of their kernels."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

from attrs import frozen

from magnitude.api import Choice, Executor, Floats, Graph, KVFormat, Span, Trial, Tunable, digest

from .dummy_batches import DummyBatches, Workload
from .kernel_ops import Space
from .programs import GpuProgram, Programs

_TOLERANCE = 0.01
"""Candidates only reorder sums, but that can change how an operand is rounded."""
_Program = TypeVar("_Program", bound=GpuProgram)
_Source = TypeVar("_Source", bound=Hashable)
_Executor = TypeVar("_Executor", bound=Executor)
_Model = TypeVar("_Model")
_Calls = TypeVar("_Calls")


@frozen
class TunableKernel(Generic[_Source]):
    source: _Source
    """The kernel's source with the default of each parameter."""
    text: object
    """The parts of `source` that decide its speed."""
    name: str
    space: Space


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

    defaults: _Calls
    without: _Calls
    """The step with every call of the kernel left out."""
    with_choice: Callable[[Choice], _Calls]
    step_timer: Callable[[_Calls], Callable[[], float]]
    kernel_timer: Callable[[_Calls], Callable[[], float]]
    """Times the kernel's first call alone, multiplied by the number of its calls."""
    result: Callable[[_Calls], Floats]
    """Runs the step far enough to show whether the kernel is right."""


@frozen
class _KernelTrial:
    seconds: Callable[[], float]
    result: Callable[[], Floats]


class GpuWeights(ABC, Generic[_Model, _Program, _Source, _Executor]):
    """The `DeviceWeights` of a GPU. From the first trial until the next `compile`, it holds an
    executor with a filled cache."""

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
                            key=digest(self._identity, kernel.text),
                            workload=workload.name,
                            parameters=kernel.space,
                            tolerance=_TOLERANCE,
                            bench=partial(trials, kernel.source),
                        )
        return list(found.values())

    def compile(self, kv: KVFormat, choices: Mapping[str, Choice]) -> Executor:
        self._end_trials()
        programs = self._programs(self.graph, kv)
        texts = {k.source: k.text for each in programs.all for k in self.tunable_kernels(each)}
        keys = {source: digest(self._identity, text) for source, text in texts.items()}
        chosen = {source: choices[key] for source, key in keys.items() if key in choices}
        return self.executor(programs, chosen)

    def close(self) -> None:
        self._end_trials()
        self._free()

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
            executor = self._filled = self.executor(programs, {})
            batches.fill(executor)
        spans, parts = batches.spans(workload), workload.parts(programs)
        with ExitStack() as recordings:
            step = TrialStep(executor, spans, parts, workload.tokens == 1, recordings)
            bench, others = self.bench(step, program, source), 0.0
            if step.decodes:
                whole = bench.step_timer(bench.defaults)()
                others = min(bench.step_timer(bench.without)(), 0.97 * whole)

            def result(calls: object) -> Floats:
                batches.rewind(executor, workload)
                return bench.result(calls)

            def compile_trial(choice: Choice) -> Trial:
                calls = bench.with_choice(choice)
                time = (bench.step_timer if step.decodes else bench.kernel_timer)(calls)
                return _KernelTrial(lambda: max(time() - others, 1e-7), partial(result, calls))

            yield compile_trial

    def _end_trials(self) -> None:
        if self._filled:
            self._filled.close()
            self._filled = None
