"""A model's weights on a GPU: what is offered for tuning, and how choices reach a plan."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Generic, Protocol, TypeVar

from attrs import frozen

from magnitude.backend import KVFormat
from magnitude.graph.graph import Graph
from magnitude.plan import Plan, Span
from magnitude.planning.programs import Program, Programs
from magnitude.planning.rehearsal import Rehearsal, Workload
from magnitude.storage import digest
from magnitude.tuning.contract import Choice, Trial, Tunable
from magnitude.weights.formats import Floats

_TOLERANCE = 0.01
"""Candidates only reorder sums, but that can change how an operand is rounded."""
_Program = TypeVar("_Program", bound=Program)
_Source = TypeVar("_Source", bound=Hashable)
_Plan = TypeVar("_Plan", bound=Plan)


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
class Setting(Generic[_Program, _Plan]):
    """A made-up step on a plan with a filled cache."""

    plan: _Plan
    spans: Sequence[Span]
    parts: Sequence[tuple[_Program, int]]
    """Its body and its tail, and the rows of each."""
    decodes: bool
    rewind: Callable[[], None]
    """Undoes what it did to recurrent state, so that results can be compared."""


class Kernels(Protocol[_Program, _Source, _Plan]):
    """What a backend supplies to `Weights`."""

    def offers(self, program: _Program) -> Iterable[Offer[_Source]]: ...

    def plan(self, programs: Programs[_Program], chosen: Mapping[_Source, Choice]) -> _Plan: ...

    def bench(
        self, setting: Setting[_Program, _Plan], program: _Program, source: _Source
    ) -> AbstractContextManager[Callable[[Choice], Trial]]: ...

    def close(self) -> None:
        """Free the weights."""


class Weights(Generic[_Program, _Source, _Plan]):
    """A `Resident`. From the first trial until the next plan, it holds one with a filled cache."""

    def __init__(
        self,
        graph: Graph,
        kernels: Kernels[_Program, _Source, _Plan],
        programs: Callable[[KVFormat], Programs[_Program]],
        identity: str,
    ) -> None:
        """`identity` changes with the device, and with its driver or compiler."""
        self._graph, self._kernels, self._programs = graph, kernels, programs
        self._identity = identity
        self._filled: _Plan | None = None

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

    def plan(self, kv: KVFormat, choices: Mapping[str, Choice]) -> Plan:
        self._end_trials()
        programs = self._programs(kv)
        offers = {o.source: o for program in programs.all for o in self._kernels.offers(program)}
        keys = {source: digest(self._identity, offer.text) for source, offer in offers.items()}
        chosen = {source: choices[key] for source, key in keys.items() if key in choices}
        return self._kernels.plan(programs, chosen)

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
        if not (plan := self._filled):
            plan = self._filled = self._kernels.plan(programs, {})
            rehearsal.fill(plan)
        spans, parts = rehearsal.spans(workload), workload.parts(programs)
        rewind = partial(rehearsal.rewind, plan, workload)
        setting = Setting(plan, spans, parts, workload.tokens == 1, rewind)
        with self._kernels.bench(setting, program, source) as compile_trial:
            yield compile_trial

    def _end_trials(self) -> None:
        if self._filled:
            self._filled.close()
            self._filled = None
