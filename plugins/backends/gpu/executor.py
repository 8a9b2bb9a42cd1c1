"""The executor that GPU backends share. It keeps the step contract, and a driver does the rest."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from magnitude.api import (
    Choice,
    Executor,
    Floats,
    Graph,
    RowSampling,
    Span,
    SpanOutput,
    StartedStep,
    Value,
    bucket,
    returns_rows,
    span_outputs,
    step_inputs,
    step_sampling,
)

from .batch import BatchWriter, GpuPool
from .offloading.cache import ExpertCache
from .offloading.exchange import Exchange
from .programs import GpuProgram, Programs
from .sampling import has_wide_nucleus, is_wide, read_report, write_sampling
from .split_kv import MAX_SPANS

BATCH_BYTES = 8 << 20
_Program = TypeVar("_Program", bound=GpuProgram)


@frozen
class Outcomes:
    """A batch and inputs for each number of `drafted` tokens that the step before may accept."""

    drafted: Sequence[int]
    batches: Sequence[memoryview]
    inputs: Mapping[Value, Sequence[Floats]]


@frozen(kw_only=True)
class GpuStep(Generic[_Program]):
    """A checked step, for a driver to launch. Counts of rows are rounded up by `bucket`, so that
    few sizes need recording."""

    batch: memoryview
    body: _Program
    rows: int
    tail: _Program | None
    outputs: int
    exact: tuple[int, int]
    """The rows and the outputs, before rounding."""
    depth: int
    """The length of the longest sequence."""
    inputs: Mapping[Value, Floats]
    downloads: Mapping[Value, int]
    """How many rows of each output the host needs."""
    outcomes: Outcomes | None = None
    """It takes the place of `batch` and `inputs`, in a driver that `chooses_outcomes`."""

    @property
    def parts(self) -> list[tuple[_Program, int]]:
        return [(self.body, self.rows), *([(self.tail, self.outputs)] if self.tail else [])]

    @property
    def recordings(self) -> list[tuple[tuple[_Program, int], ...]]:
        """The programs to run, each with its rows, grouped as they are best recorded. Decoding gets
        one recording. One for every other pair of sizes would take much time and memory."""
        return [tuple(self.parts)] if self.rows == self.outputs else [(p,) for p in self.parts]


@frozen(kw_only=True)
class GpuSampling:
    """A step's sampling, for a driver to launch after its forward pass."""

    description: memoryview
    outputs: int
    """The rows, rounded up by `bucket`."""
    wide: bool
    """Whether any row `is_wide`."""
    wide_nucleus: bool
    """Whether any row has one."""
    logprobs: bool

    @property
    def recording(self) -> Hashable:
        """Equal for steps that launch the same kernels."""
        return self.outputs, self.wide, self.wide_nucleus, self.logprobs


Wait = Callable[[], Sequence[SpanOutput]]


class StepQueue:
    """Counts an executor's unfinished steps, and refuses what `Executor.start` does not allow."""

    def __init__(self) -> None:
        self.unfinished = 0
        self._blocking: object = None
        """The step that no other may follow yet, as it is unsampled or returns rows."""

    def check_idle(self) -> None:
        if self.unfinished:
            raise ValueError("the steps that were started must be finished first")

    def check_room(self) -> None:
        if self.unfinished == 2 or self._blocking:
            raise ValueError(
                "two steps may be unfinished, and only the later may be unsampled or return rows"
            )

    def add(
        self, spans: Sequence[Span], sample: Callable[[Sequence[RowSampling]], Wait]
    ) -> StartedStep:
        """Counts a launched step until it is waited for. `sample` launches the rest of it."""
        waits: list[Wait] = []
        self._blocking = own = object()
        self.unfinished += 1

        def sample_once(sampling: Sequence[RowSampling]) -> None:
            if waits or self._blocking is not own:
                raise ValueError("a step is sampled once, before it is waited for")
            waits.append(sample(sampling))
            self._blocking = own if returns_rows(spans) else None

        def finish() -> Sequence[SpanOutput]:
            self.unfinished -= 1
            self._blocking = None if self._blocking is own else self._blocking
            if not waits:
                raise ValueError("the step was not sampled")
            return waits[0]()

        return StartedStep(sample_once, finish)


class GpuExecutor(Executor, Generic[_Program]):
    max_outputs = MAX_SPANS
    chooses_outcomes = False
    tunable_sources: Mapping[str, Hashable] = {}
    """The default source of each `Tunable.key`."""

    def __init__(
        self,
        graph: Graph,
        programs: Programs[_Program],
        pools: Sequence[GpuPool],
        resources: ExitStack,
        expert_cache: ExpertCache | None = None,
    ) -> None:
        """Takes over `resources`, to free them when it is closed or dropped."""
        self._free = weakref.finalize(self, resources.pop_all().close)
        self._free.atexit = False
        self.pools, self.max_rows, self.chunk_rows = pools, programs.max_rows, programs.chunk_rows
        self.turn = 0
        """The last step's turn, 0 or 1. A step is written while the one before it runs, so a driver
        has two of whatever the host writes or reads for an overlapped step."""
        self._graph, self._programs, self._expert_cache = graph, programs, expert_cache
        self._vocabulary = logits.width if (logits := graph.outputs.get("logits")) else 0
        self._writer = BatchWriter(pools, self.max_rows, graph.token_limit)
        self._steps, self._sampled = StepQueue(), 0
        self._zero_rows: dict[str, int] = {}
        self._queued_draft: Callable[[], None] | None = None

    @abstractmethod
    def choose(self, choices: Mapping[Any, Choice]) -> None:
        """Load the kernels, and forget all recordings. `choices` is keyed by default source."""

    @abstractmethod
    def launch(self, step: GpuStep[_Program]) -> None:
        """Queue the step's uploads, kernels and downloads."""

    @abstractmethod
    def launch_sampling(self, sampling: GpuSampling) -> None:
        """Queue the kernels that sample the last step's logits and fill its turn's `report`."""

    @abstractmethod
    def mark(self) -> Callable[[], None]:
        """The result, which is called once, waits for all that has been queued so far."""

    @abstractmethod
    def report(self, turn: int) -> NDArray[np.uint8]: ...

    @abstractmethod
    def downloaded(self, output: Value, rows: int) -> Floats: ...

    def run(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        return self._run(self._graph, self._programs, spans)

    def draft(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        if not (self._graph.draft and self._programs.draft):
            return super().draft(spans)
        return self._run(self._graph.draft, self._programs.draft, spans)

    def start(self, spans: Sequence[Span]) -> StartedStep:
        self._steps.check_room()
        step = self.prepare(self._graph, self._programs, spans, returns_rows(spans))
        self._launch(step)
        self._sampled = 0
        started = self._steps.add(spans, partial(self._sample, spans, step))
        if self.chooses_outcomes and self._graph.draft and len(spans) == 1 and spans[0].samples:
            return evolve(started, draft_next=partial(self._draft_next, spans[0]))
        return started

    def retune(self, choices: Mapping[str, Choice]) -> None:
        self._steps.check_idle()
        self.choose({s: choices[key] for key, s in self.tunable_sources.items() if key in choices})

    def expert_counts(self) -> tuple[int, int]:
        return (cache.needed, cache.missed) if (cache := self._expert_cache) else (0, 0)

    def exchange(self, point: Exchange | None, step: GpuStep[_Program]) -> None:
        """A driver calls this after launching each of a step's `segments`."""
        if point and self._expert_cache:
            self._expert_cache.exchange(point, step.exact[point.experts.indices.selected])

    def close(self) -> None:
        self.pools = []
        self._free()

    def write_batch(self, body: _Program, spans: Sequence[Span]) -> memoryview:
        """Takes the next turn, and describes a step to its kernels in at most `BATCH_BYTES`."""
        self._check_open()
        self._finish_draft()  # One that nobody waited for still has its turn.
        batch = self._batch(body, spans)
        self.turn = 1 - self.turn
        return batch

    def _batch(self, body: _Program, spans: Sequence[Span]) -> memoryview:
        batch = memoryview(self._writer.write(spans, body.context.kv_splits, self._sampled))
        if batch.nbytes > BATCH_BYTES:
            raise ValueError("the step's page tables are too large")
        return batch.cast("B")

    def _draft_next(self, last: Span, spans: Sequence[Span]) -> Callable[[], Mapping[str, Floats]]:
        graph, programs = self._graph.draft, self._programs.draft
        assert graph and programs
        alike = {(len(span.tokens), span.outputs, *span.inputs) for span in spans}
        if not len(spans) == self._sampled == 1 + last.speculative or len(alike) > 1:
            raise ValueError("each row that a step sampled needs a span, all of one shape")
        step = self.prepare(graph, programs, spans[:1], download=True)
        names = {name: value for name, value in graph.inputs.items() if value in step.inputs}
        inputs = [step_inputs(graph, [span], names) for span in spans]
        outcomes = Outcomes(
            last.tokens[len(last.tokens) - last.speculative :],
            [step.batch, *(self._batch(step.body, [span]) for span in spans[1:])],
            {value: [each[name] for each in inputs] for name, value in names.items()},
        )
        self._launch(evolve(step, outcomes=outcomes))
        self._queued_draft = self.mark()

        def rows() -> Mapping[str, Floats]:
            self._check_open()
            self._finish_draft()
            return self._rows(graph, step)

        return rows

    def _finish_draft(self) -> None:
        wait, self._queued_draft = self._queued_draft, None
        if wait:
            wait()

    def _sample(
        self, spans: Sequence[Span], step: GpuStep[_Program], sampling: Sequence[RowSampling]
    ) -> Wait:
        self._check_open()
        if rows := step_sampling(spans, sampling, self._vocabulary):
            if (description := write_sampling(rows, self._vocabulary)).nbytes > BATCH_BYTES:
                raise ValueError("the step's biases and masks are too large")
            logprobs = any(row.logprobs is not None for row in rows)
            self.launch_sampling(
                GpuSampling(
                    description=description,
                    outputs=step.outputs,
                    wide=any(is_wide(row, self._vocabulary) for row in rows),
                    wide_nucleus=any(has_wide_nucleus(row, self._vocabulary) for row in rows),
                    logprobs=logprobs,
                )
            )
        wait, turn, self._sampled = self.mark(), self.turn, len(rows)

        def finish() -> Sequence[SpanOutput]:
            self._check_open()
            wait()
            downloaded = self._rows(self._graph, step) if step.downloads else {}
            return span_outputs(spans, *read_report(self.report(turn), rows), downloaded)

        return finish

    def _launch(self, step: GpuStep[_Program]) -> None:
        zero_rows, self._zero_rows = self._zero_rows, {}  # A step that fails may upload nothing.
        with self._expert_cache.step() if self._expert_cache else nullcontext():
            self.launch(step)
        self._zero_rows = zero_rows

    def _check_open(self) -> None:
        if not self._free.alive:
            raise ValueError("the executor is closed")

    def _run(
        self, graph: Graph, programs: Programs[_Program], spans: Sequence[Span]
    ) -> Mapping[str, Floats]:
        self._steps.check_idle()
        self._sampled = 0
        self._launch(step := self.prepare(graph, programs, spans, download=True))
        self.mark()()
        return self._rows(graph, step)

    def prepare(
        self,
        graph: Graph,
        programs: Programs[_Program],
        spans: Sequence[Span],
        download: bool,
    ) -> GpuStep[_Program]:
        rows, outputs = sum(len(s.tokens) for s in spans), sum(s.outputs for s in spans)
        body, wanted = programs.body(rows), graph.outputs.values() if download else ()
        return GpuStep(
            batch=self.write_batch(body, spans),
            body=body,
            rows=min(bucket(rows), programs.max_rows),
            tail=programs.tail(outputs) if outputs else None,
            outputs=bucket(outputs),
            exact=(rows, outputs),
            depth=max(span.start + len(span.tokens) for span in spans),
            inputs=self._changed_inputs(graph, spans, rows),
            downloads={value: outputs if value.selected else rows for value in wanted},
        )

    def _changed_inputs(
        self, graph: Graph, spans: Sequence[Span], rows: int
    ) -> dict[Value, Floats]:
        """Inputs stay on the device, so a model that can see uploads nothing for plain text."""
        given = {name for span in spans for name in span.inputs}
        names = [n for n in graph.inputs if n in given or self._zero_rows.get(n, 0) < rows]
        inputs = step_inputs(graph, spans, names)
        self._zero_rows |= {name: 0 if name in given else rows for name in names}
        return {graph.inputs[name]: each for name, each in inputs.items()}

    def _rows(self, graph: Graph, step: GpuStep[_Program]) -> dict[str, Floats]:
        return {name: self.downloaded(v, step.downloads[v]) for name, v in graph.outputs.items()}
