"""The step contract: how the engine runs a backend's compiled model.

A step is a ragged batch of spans, one for each sequence. A span brings its own inputs and says how
its rows are sampled, and gets its own outputs back, so one request never decides how another runs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray

from magnitude.graph.graph import Graph
from magnitude.graph.state import Recurrent, Retention, Window
from magnitude.weights.formats import Floats

NO_TOKEN = -1
"""What a device samples from a row whose best logit is not a finite number."""


@frozen(kw_only=True)
class Capabilities:
    """What a backend can do beyond `Executor.run`. A device declares them, and its executors repeat
    them. The engine asks for nothing that is not declared."""

    inputs: bool = False
    """The backend takes `Span.inputs`, and can give an output for every token, as pipeline stages
    need."""
    sampling: bool = False
    """`Executor.start` takes `Span.sampling`."""
    overlap: bool = False
    """A step may start while the one before runs, and read its tokens by `pending_token`."""
    draft_graphs: bool = False
    """`Executor.draft` runs `Graph.draft`."""
    expert_offloading: bool = False
    """`Device.load_offloaded` keeps only some experts on the device."""


@frozen
class PageTable:
    """One sequence's pages in one state group.

    Paged and window groups: `pages[i]` holds the positions from `(first + i) * page_tokens`, and
    the table covers every position that the span reads or writes.

    Recurrent groups: `pages[0]` holds the state before the span. The state after its last certain
    token is written there, and the state after speculative token i (from 1) to `pages[i]`.
    """

    pages: Sequence[int]
    first: int = 0


@frozen(kw_only=True, eq=False)
class RowSampling:
    """How to sample a token from a row of logits. The default is greedy.

    Add `biases`, and drop the tokens that `mask` does not allow. At a `temperature` of 0, take the
    first of the best. Otherwise keep the `top_k` best (all if 0) and their ties; of those, the
    fewest best that hold `top_p` of the weight, and weigh at least `min_p` of the best. Take the
    token, in order of id, at which their running weight passes `fraction` of their total.
    """

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    fraction: float = 0
    biases: Mapping[int, float] = field(factory=dict)
    mask: NDArray[np.bool_] | None = None


@frozen
class Span:
    """The new tokens of one sequence. No other span of the step touches a page that it writes."""

    tokens: Sequence[int]
    start: int
    """The position of `tokens[0]`: how many tokens the state already holds."""
    outputs: int
    """How many of the last tokens need outputs; 0 in the middle of a chunked prefill."""
    tables: Sequence[PageTable]
    """One table for each of `Executor.pools`."""
    speculative: int = 0
    """How many of the last tokens are a draft, which may be taken back. Never all of them."""
    inputs: Mapping[str, Floats] = field(factory=dict)
    """Values of `Graph.inputs`, with a row for each token. One that is left out is zeros."""
    sampling: Sequence[RowSampling] = ()
    """One for each output row, if the device is to sample them. Otherwise the rows come back."""


@frozen
class SpanOutput:
    """What a step gives one span: sampled tokens, or else its rows of the graph's outputs."""

    tokens: Sequence[int] = ()
    rows: Mapping[str, Floats] = field(factory=dict)


def pending_token(row: int) -> int:
    """Stands in a span for the token that the step before is sampling from that output row."""
    return -1 - row


class PagePool(ABC):
    """The memory of one state group. The engine numbers pages from 0, lowest free first."""

    retention: Retention
    page_bytes: int

    @abstractmethod
    def commit(self, page: int) -> None:
        """Back a page with memory, of any content. May raise `InsufficientMemoryError`."""

    @abstractmethod
    def release(self, page: int) -> None:
        """Let the page's memory go back to the system."""

    @abstractmethod
    def copy(self, source: int, target: int) -> None: ...

    @abstractmethod
    def read(self, page: int) -> bytes: ...

    @abstractmethod
    def write(self, page: int, data: bytes) -> None: ...

    def room(self) -> int | None:
        """The bytes that still fit, for a pool that may fill before the engine's budget does."""
        return None


class Executor(ABC):
    """A graph compiled for one device and cache format, which vLLM calls a model runner. It is used
    by one thread at a time."""

    capabilities = Capabilities()
    pools: Sequence[PagePool]
    max_rows: int
    """The most tokens in one step, over all spans."""
    max_outputs: int
    """The most output rows in one step, and the most spans."""

    @abstractmethod
    def run(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        """Run one step that samples nothing. Returns the graph's outputs, such as `logits`, with
        the spans' rows in order. The caller may use and overwrite them until the next step."""

    def start(self, spans: Sequence[Span]) -> Callable[[], Sequence[SpanOutput]]:
        """Start one step. The result waits for it, and gives each span's output.

        With `Capabilities.overlap`, one more step may start before that call, unless this one
        `returns_rows`. Pools may be used meanwhile, and act after the steps that have started.
        """
        outputs = span_outputs(spans, (), self.run(spans))
        return lambda: outputs

    def draft(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        """Run the draft graph on the same pools, as `run` does the main one. Every row is an
        output, so there are at most `max_outputs`, and none is speculative."""
        raise ValueError("the executor has no draft graph")

    def pause_with(self, pause: Callable[[], None]) -> None:  # noqa: B027
        """Lets the throttle act within long prefill steps, which may then call `pause` several
        times a second with the device idle. It may block, and does not use the executor. A step
        with an output for every row must not call it, since drafting goes by the times of those."""

    def expert_counts(self) -> tuple[int, int]:
        """How often a step needed an offloaded expert, and how often that had to be fetched. Any
        thread may ask, and it never waits."""
        return 0, 0

    def peak_device_bytes(self) -> int | None:
        """The most memory taken so far, on a device that has its own."""
        return None

    @abstractmethod
    def close(self) -> None: ...


def returns_rows(spans: Sequence[Span]) -> bool:
    return any(span.outputs and not span.sampling for span in spans)


def step_sampling(spans: Sequence[Span], vocabulary: int) -> list[RowSampling]:
    """How to sample every output row, or nothing if no span asks. Rows that come back are sampled
    greedily, which leaves their logits as they are."""
    if not any(span.sampling for span in spans):
        return []
    rows = [row for span in spans for row in span.sampling or [RowSampling()] * span.outputs]
    if any(len(span.sampling) not in (0, span.outputs) for span in spans):
        raise ValueError("a span samples all of its outputs, or none")
    if any(not 0 <= token < vocabulary for row in rows for token in row.biases):
        raise ValueError("a bias is for a token that has no logit")
    if any(row.mask is not None and row.mask.shape != (vocabulary,) for row in rows):
        raise ValueError("a mask needs one entry for each logit")
    return rows


def span_outputs(
    spans: Sequence[Span], tokens: Sequence[int], rows: Mapping[str, Floats]
) -> list[SpanOutput]:
    """Divides a step's sampled tokens and output rows among its spans."""
    outputs, end = [], 0
    for span in spans:
        own, end = slice(end, end + span.outputs), end + span.outputs
        if span.sampling:
            outputs.append(SpanOutput(tokens[own]))
        else:
            outputs.append(SpanOutput(rows={name: each[own] for name, each in rows.items()}))
    return outputs


def step_inputs(graph: Graph, spans: Sequence[Span]) -> dict[str, Floats]:
    """Each of the graph's inputs, with a row for every token of the step."""
    for span in spans:
        for name, rows in span.inputs.items():
            if name not in graph.inputs:
                raise ValueError(f"the model has no input named {name}")
            if rows.shape != (shape := (len(span.tokens), graph.inputs[name].width)):
                raise ValueError(f"the input {name} must have the shape {shape}, not {rows.shape}")
    joined = {}
    for name, value in graph.inputs.items():
        parts = [
            s.inputs[name] if name in s.inputs else np.zeros((len(s.tokens), value.width), "f4")
            for s in spans
        ]
        whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
        joined[name] = np.ascontiguousarray(whole, np.float32)
    return joined


def split_inputs(spans: Sequence[Span], inputs: Mapping[str, Floats]) -> list[dict[str, Floats]]:
    """The reverse of `step_inputs`: each span's rows."""
    own, end = [], 0
    for span in spans:
        start, end = end, end + len(span.tokens)
        own.append({name: rows[start:end] for name, rows in inputs.items()})
    return own


def check_spans(
    spans: Sequence[Span], pools: Sequence[PagePool], max_rows: int, max_outputs: int, ids: range
) -> None:
    """Raise `ValueError` for a step that native code must not see."""
    rows = outputs = 0
    for span in spans:
        count = len(span.tokens)
        if not (span.start >= 0 and 0 <= span.outputs <= count and 0 <= span.speculative < count):
            raise ValueError("a span needs tokens, at least as many as its outputs, one certain")
        if min(span.tokens) < ids.start or max(span.tokens) >= ids.stop:
            raise ValueError(f"token ids must be from 0 to {ids.stop - 1}")
        for pool, table in zip(pools, span.tables, strict=True):
            if not _covers(table, pool.retention, span):
                raise ValueError("a page table does not cover its span")
        rows, outputs = rows + count, outputs + span.outputs
    if not 0 < rows <= max_rows or max(outputs, len(spans)) > max_outputs:
        raise ValueError(f"a step takes 1 to {max_rows} tokens and up to {max_outputs} outputs")


def _covers(table: PageTable, kind: Retention, span: Span) -> bool:
    if isinstance(kind, Recurrent):
        return table.first == 0 and len(table.pages) > span.speculative
    oldest = max(span.start - kind.tokens + 1, 0) if isinstance(kind, Window) else 0
    end = (table.first + len(table.pages)) * kind.page_tokens
    return table.first * kind.page_tokens <= oldest and span.start + len(span.tokens) <= end
