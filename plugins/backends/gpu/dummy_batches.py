"""Dummy batches on a filled cache, in which a backend can time its kernels."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from attrs import frozen

from magnitude.api import (
    Executor,
    Graph,
    Paged,
    PageGroup,
    PageTable,
    Recurrent,
    Retention,
    Span,
    Window,
    ceil_div,
)

from .programs import GpuProgram, Programs

DEPTH = 32768
_FILLED_ROWS = 256
"""A longer step would keep a request waiting that comes while an idle server tunes."""
_Program = TypeVar("_Program", bound=GpuProgram)


@frozen
class Workload:
    name: str
    sequences: int
    tokens: int
    """The new tokens of each sequence."""
    speculative: int = 0

    @property
    def outputs(self) -> int:
        """The rows that need logits, each of which leaves a recurrent state."""
        return self.sequences * (1 + self.speculative)

    @property
    def decodes(self) -> bool:
        return self.tokens == 1 + self.speculative

    def parts(self, programs: Programs[_Program]) -> list[tuple[_Program, int]]:
        """The step's body and its tail, and the rows of each."""
        rows, outputs = self.sequences * self.tokens, self.outputs
        return [(programs.body(rows), rows), (programs.tail(outputs), outputs)]


class DummyBatches:
    def __init__(
        self, graph: Graph, groups: Sequence[PageGroup], max_rows: int, memory: int
    ) -> None:
        """The cache is as deep as `memory` bytes allow."""
        self._token_limit, self._groups, self._max_rows = graph.token_limit, groups, max_rows
        self._inputs = graph.inputs
        prefill = Workload("prefill", 1, min(max_rows, graph.context))
        verify = Workload("verify", 1, 8, speculative=7)
        wanted = Workload("decode", 1, 1), Workload("batch", 16, 1), verify, prefill
        self.workloads = [w for w in wanted if self._bytes(max_rows, w.outputs) <= memory]
        most = max((workload.outputs for workload in self.workloads), default=1)
        self._depth = DEPTH
        while self._depth > max_rows and (
            self._depth >= graph.context or self._bytes(self._depth, most) > memory
        ):
            self._depth //= 2
        self._pages = [self._page_count(group.retention, self._depth, most) for group in groups]

    def fill(self, executor: Executor) -> None:
        """One step is really run, and its pages are copied to make the cache longer."""
        rows = self._max_rows if self._inputs else min(self._max_rows, _FILLED_ROWS)
        for pool, count in zip(executor.pools, self._pages, strict=True):
            for page in range(count):
                pool.commit(page)
            if isinstance(kind := pool.retention, Paged) and kind.page_tokens > rows:
                pool.write(0, bytes(pool.page_bytes))  # the step fills only a part of it
        random = np.random.default_rng(0)
        tokens = random.integers(self._token_limit, size=rows).tolist()
        # The inputs stay on the device for the timed steps too.
        inputs = {
            n: random.standard_normal((rows, v.width), np.float32) for n, v in self._inputs.items()
        }
        tables = [PageTable(range(count)) for count in self._pages]
        executor.run([Span(tokens, 0, 0, tables, inputs=inputs)])
        for pool, count in zip(executor.pools, self._pages, strict=True):
            kind = pool.retention
            filled = 1 if isinstance(kind, Recurrent) else max(rows // kind.page_tokens, 1)
            for page in range(filled, count):
                pool.copy(page % filled, page)

    def spans(self, workload: Workload) -> list[Span]:
        """Sequences divide the cache, and each ends in a page of its own."""
        count, drafted, depth = workload.tokens, workload.speculative, self._depth
        start = depth // workload.sequences if workload.decodes else min(depth, 2 * self._max_rows)
        random, spans = np.random.default_rng(1), []
        for index in range(workload.sequences):
            tables = []
            for group, pages in zip(self._groups, self._pages, strict=True):
                if isinstance(kind := group.retention, Recurrent):
                    tables.append(PageTable(range(index + 1, index + 2 + drafted)))
                    continue
                oldest = max(start + 1 - kind.tokens, 0) if isinstance(kind, Window) else 0
                first = oldest // kind.page_tokens
                length = ceil_div(start + count, kind.page_tokens) - first
                tables.append(
                    PageTable([(index * length + i) % pages for i in range(length)], first)
                )
            tokens = random.integers(self._token_limit, size=count).tolist()
            spans.append(Span(tokens, start, 1 + drafted, tables, drafted))
        return spans

    def rewind(self, executor: Executor, workload: Workload) -> None:
        """Undo what earlier steps did to recurrent state, so that results can be compared."""
        for pool in executor.pools:
            for index in range(workload.sequences * isinstance(pool.retention, Recurrent)):
                pool.copy(0, index + 1)

    def _bytes(self, depth: int, outputs: int) -> int:
        return sum(
            group.page_bytes * self._page_count(group.retention, depth, outputs)
            for group in self._groups
        )

    def _page_count(self, kind: Retention, depth: int, outputs: int) -> int:
        if isinstance(kind, Recurrent):
            return 1 + outputs
        kept = (min(depth, kind.tokens) if isinstance(kind, Window) else depth) + self._max_rows
        return ceil_div(kept, kind.page_tokens) + outputs
