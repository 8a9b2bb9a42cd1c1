"""A model's weights on a GPU: what is offered for tuning, and how choices reach an executor."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Generic, Protocol, TypeVar

from attrs import frozen

from magnitude.api.gpu.programs import Program, Programs
from magnitude.api.gpu.tuning_inputs import Rehearsal, Workload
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
class Offer(Generic[_Source]):
    """A kernel that has parameters."""

    source: _Source
    """As it is by default."""
    text: object
    """All of `source` that decides its speed."""
    name: str
    space: Mapping[str, Sequence[int]]


@frozen
class Candidate:
    """A `Trial` made of two functions."""

    seconds: Callable[[], float]
    result: Callable[[], Floats]


@frozen
class Setting(Generic[_Program, _Executor]):
    """A made-up step on an executor with a filled cache."""

    executor: _Executor
    spans: Sequence[Span]
    parts: Sequence[tuple[_Program, int]]
    """Its body and its tail, and the rows of each."""
    decodes: bool
    rewind: Callable[[], None]
    """Undoes what it did to recurrent state, so that results can be compared."""


class Kernels(Protocol[_Program, _Source, _Executor]):
    """What a backend supplies to `Weights`."""

    def offers(self, program: _Program) -> Iterable[Offer[_Source]]: ...

    def compile(
        self, programs: Programs[_Program], chosen: Mapping[_Source, Choice]
    ) -> _Executor: ...

    def bench(
        self, setting: Setting[_Program, _Executor], program: _Program, source: _Source
    ) -> AbstractContextManager[Callable[[Choice], Trial]]: ...

    def close(self) -> None:
        """Free the weights."""


class Weights(Generic[_Program, _Source, _Executor]):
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
        rehearsal = Rehearsal(self._graph, programs.groups, programs.max_rows, memory)
        found: dict[_Source, Tunable] = {}
        for workload in rehearsal.workloads:
            for program, _ in workload.parts(programs):
                bench = partial(self._bench, programs, rehearsal, workload, program)
                for offer in self._kernels.offers(program):
                    if offer.source not in found:
                        found[offer.source] = Tunable(
                            name=f"{offer.name} ({workload.name})",
                            key=digest(self._identity, offer.text),
                            workload=workload.name,
                            parameters=offer.space,
                            tolerance=_TOLERANCE,
                            bench=partial(bench, offer.source),
                        )
        return list(found.values())

    def compile(self, kv: KVFormat, choices: Mapping[str, Choice]) -> Executor:
        self._end_trials()
        programs = self._programs(kv)
        offers = {o.source: o for program in programs.all for o in self._kernels.offers(program)}
        keys = {source: digest(self._identity, offer.text) for source, offer in offers.items()}
        chosen = {source: choices[key] for source, key in keys.items() if key in choices}
        return self._kernels.compile(programs, chosen)

    def close(self) -> None:
        self._end_trials()
        self._kernels.close()

    @contextmanager
    def _bench(
        self,
        programs: Programs[_Program],
        rehearsal: Rehearsal,
        workload: Workload,
        program: _Program,
        source: _Source,
    ) -> Iterator[Callable[[Choice], Trial]]:
        if not (executor := self._filled):
            executor = self._filled = self._kernels.compile(programs, {})
            rehearsal.fill(executor)
        spans, parts = rehearsal.spans(workload), workload.parts(programs)
        rewind = partial(rehearsal.rewind, executor, workload)
        setting = Setting(executor, spans, parts, workload.tokens == 1, rewind)
        with self._kernels.bench(setting, program, source) as compile_trial:
            yield compile_trial

    def _end_trials(self) -> None:
        if self._filled:
            self._filled.close()
            self._filled = None
