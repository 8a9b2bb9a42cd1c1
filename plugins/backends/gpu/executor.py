"""The executor that GPU backends share. It keeps the step contract, and a driver does the rest."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Generic, TypeVar

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from magnitude.api import (
    Executor,
    Floats,
    Graph,
    RowSampling,
    Span,
    SpanOutput,
    Value,
    bucket,
    returns_rows,
    span_outputs,
    step_inputs,
    step_sampling,
)

from .batch import BatchWriter, GpuPool
from .programs import GpuProgram, Programs
from .split_kv import MAX_SPANS

BATCH_BYTES = 8 << 20
_Program = TypeVar("_Program", bound=GpuProgram)


@frozen(kw_only=True)
class GpuStep(Generic[_Program]):
    """A checked step, for a driver to launch. Counts of rows are rounded up by `bucket`, so that
    few sizes need recording."""

    batch: memoryview
    body: _Program
    rows: int
    tail: _Program | None
    outputs: int
    depth: int
    """The length of the longest sequence."""
    inputs: Mapping[Value, Floats]
    samples: bool
    downloads: Mapping[Value, int]
    """How many rows of each output the host needs."""


class StepQueue:
    """Counts an executor's unfinished steps, and refuses what `Executor.start` does not allow."""

    def __init__(self) -> None:
        self.unfinished = 0
        self._rows_pending = False

    def check_idle(self) -> None:
        if self.unfinished:
            raise ValueError("the steps that were started must be finished first")

    def check_room(self) -> None:
        if self.unfinished == 2 or self._rows_pending:
            raise ValueError("two steps may be unfinished, and only the later may return rows")

    def add(
        self, spans: Sequence[Span], wait: Callable[[], Sequence[SpanOutput]]
    ) -> Callable[[], Sequence[SpanOutput]]:
        """Counts a launched step until the result is called, which calls `wait`."""
        self._rows_pending = own_rows = returns_rows(spans)
        self.unfinished += 1

        def finish() -> Sequence[SpanOutput]:
            self.unfinished -= 1
            self._rows_pending &= not own_rows
            return wait()

        return finish


class GpuExecutor(Executor, Generic[_Program]):
    max_outputs = MAX_SPANS

    def __init__(
        self,
        graph: Graph,
        programs: Programs[_Program],
        pools: Sequence[GpuPool],
        resources: ExitStack,
    ) -> None:
        """Takes over `resources`, to free them when it is closed or dropped."""
        self._free = weakref.finalize(self, resources.pop_all().close)
        self._free.atexit = False
        self.pools, self.max_rows = pools, programs.max_rows
        self.turn = 0
        """The last step's turn, 0 or 1. A step is written while the one before it runs, so a driver
        has two of whatever the host writes or reads for an overlapped step."""
        self._graph, self._programs = graph, programs
        self._vocabulary = logits.width if (logits := graph.outputs.get("logits")) else 0
        self._writer = BatchWriter(pools, self.max_rows, graph.token_limit, self._vocabulary)
        self._steps, self._sampled = StepQueue(), 0

    @abstractmethod
    def launch(self, step: GpuStep[_Program]) -> Callable[[], None]:
        """Queue the step's uploads, kernels and downloads. The result waits for them."""

    @abstractmethod
    def sampled_tokens(self, turn: int) -> NDArray[np.int32]: ...

    @abstractmethod
    def downloaded(self, output: Value, rows: int) -> Floats: ...

    def run(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        return self._run(self._graph, self._programs, spans)

    def draft(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        if not (self._graph.draft and self._programs.draft):
            return super().draft(spans)
        return self._run(self._graph.draft, self._programs.draft, spans)

    def start(self, spans: Sequence[Span]) -> Callable[[], Sequence[SpanOutput]]:
        self._steps.check_room()
        sampling, downloads = step_sampling(spans, self._vocabulary), returns_rows(spans)
        step = self._prepare(self._graph, self._programs, spans, sampling, downloads)
        wait, turn = self.launch(step), self.turn
        self._sampled = len(sampling)

        def finish() -> Sequence[SpanOutput]:
            self._check_open()
            wait()
            tokens = self.sampled_tokens(turn)[: len(sampling)].tolist()
            return span_outputs(spans, tokens, self._rows(self._graph, step) if downloads else {})

        return self._steps.add(spans, finish)

    def close(self) -> None:
        self.pools = []
        self._free()

    def write_batch(
        self, body: _Program, spans: Sequence[Span], sampling: Sequence[RowSampling] = ()
    ) -> memoryview:
        """Takes the next turn, and describes a step to its kernels in at most `BATCH_BYTES`."""
        self._check_open()
        batch = memoryview(
            self._writer.write(spans, body.context.kv_splits, sampling, self._sampled)
        )
        if batch.nbytes > BATCH_BYTES:
            raise ValueError("the step's page tables, biases and masks are too large")
        self.turn = 1 - self.turn
        return batch.cast("B")

    def _check_open(self) -> None:
        if not self._free.alive:
            raise ValueError("the executor is closed")

    def _run(
        self, graph: Graph, programs: Programs[_Program], spans: Sequence[Span]
    ) -> Mapping[str, Floats]:
        self._steps.check_idle()
        self._sampled = 0
        self.launch(step := self._prepare(graph, programs, spans, (), download=True))()
        return self._rows(graph, step)

    def _prepare(
        self,
        graph: Graph,
        programs: Programs[_Program],
        spans: Sequence[Span],
        sampling: Sequence[RowSampling],
        download: bool,
    ) -> GpuStep[_Program]:
        rows, outputs = sum(len(s.tokens) for s in spans), sum(s.outputs for s in spans)
        body, wanted = programs.body(bucket(rows)), graph.outputs.values() if download else ()
        inputs = {graph.inputs[name]: each for name, each in step_inputs(graph, spans).items()}
        return GpuStep(
            batch=self.write_batch(body, spans, sampling),
            body=body,
            rows=bucket(rows),
            tail=programs.tail(outputs) if outputs else None,
            outputs=bucket(outputs),
            depth=max(span.start + len(span.tokens) for span in spans),
            inputs=inputs,
            samples=bool(sampling),
            downloads={value: outputs if value.selected else rows for value in wanted},
        )

    def _rows(self, graph: Graph, step: GpuStep[_Program]) -> dict[str, Floats]:
        return {name: self.downloaded(v, step.downloads[v]) for name, v in graph.outputs.items()}
