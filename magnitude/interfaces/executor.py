"""The contract between the engine and a backend's compiled model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

from attrs import frozen

from magnitude.graph.state import Recurrent, Retention, Window
from magnitude.weights.formats import Floats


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


@frozen
class Span:
    """The new tokens of one sequence. No other span of the step touches a page that it writes."""

    tokens: Sequence[int]
    start: int
    """The position of `tokens[0]`: how many tokens the state already holds."""
    outputs: int
    """How many of the last tokens need outputs; 0 in the middle of a prompt."""
    tables: Sequence[PageTable]
    """One for each of `Executor.pools`."""
    speculative: int = 0
    """How many of the last tokens may be taken back. Fewer than `len(tokens)`."""


class PagePool(Protocol):
    """The memory of one state group. The engine numbers pages from 0, lowest free first."""

    @property
    def retention(self) -> Retention: ...

    @property
    def page_bytes(self) -> int: ...

    def commit(self, page: int) -> None:
        """Back a page with memory, of any content. May raise `InsufficientMemoryError`."""

    def release(self, page: int) -> None:
        """Let the page's memory go back to the system."""

    def copy(self, source: int, target: int) -> None: ...

    def read(self, page: int) -> bytes: ...

    def write(self, page: int, data: bytes) -> None: ...


class Executor(Protocol):
    """A graph compiled for one device and cache format. Used by one thread at a time."""

    @property
    def pools(self) -> Sequence[PagePool]: ...

    @property
    def max_rows(self) -> int:
        """The most tokens in one step, over all spans."""

    @property
    def max_outputs(self) -> int:
        """The most output rows in one step, and the most spans."""

    def run(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        """Run one step. Returns the graph's outputs, such as `logits`, with the spans' rows in
        order. They are valid until the next call, and the caller may overwrite them."""

    def close(self) -> None: ...


@frozen(kw_only=True)
class RowSampling:
    """How to choose a token from a row of logits.

    Add `biases`. At a `temperature` of 0, take the first of the best. Otherwise keep the `top_k`
    best (all if 0) and their ties; of those, the fewest best that hold `top_p` of the weight, and
    weigh at least `min_p` of the best. Take the token, in order of id, at which their running
    weight passes `fraction` of their total.
    """

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    fraction: float
    biases: Mapping[int, float]


@runtime_checkable
class ChoosingPlan(Protocol):
    """An executor that can also choose tokens, so that its device need not wait between steps."""

    def start(
        self, spans: Sequence[Span], draws: Sequence[RowSampling]
    ) -> Callable[[], Sequence[int]]:
        """Start a step, with a draw for each output row. The result waits for the chosen tokens,
        which are -1 where the best logit is not finite.

        One more step may start before that call; its token -1 - i is this step's choice i. Pools
        may be used meanwhile, and act after the steps that have started.
        """


class DraftingPlan(Protocol):
    """An executor for a graph that has a `draft`."""

    def draft(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        """Run the draft graph on the executor's pools, as `run` does the main one. Every row is an
        output, so there are at most `max_outputs`, and none is speculative."""


class SegmentPlan(Executor, Protocol):
    """An executor on a device that has `runs_segments = True`, for some of a model's layers.

    Any segment but the last has one output, which is not `selected`: `run` gives its row for every
    token. Any but the first has `Graph.fed`.
    """

    def feed(self, rows: Floats) -> None:
        """The value of `fed` in the next step, for every token."""


@runtime_checkable
class PausingPlan(Protocol):
    """An executor whose steps can last so long that the throttle must act within them."""

    def pause_with(self, pause: Callable[[], None]) -> None:
        """From now on, a long step that reads a prompt calls `pause` several times a second,
        with its device idle. That call may block, and does not use the executor. A step with an
        output for every row never calls it, since drafting goes by the times of those."""


@runtime_checkable
class StreamingPlan(Protocol):
    """An executor for a graph that has `streamed` experts."""

    def expert_counts(self) -> tuple[int, int]:
        """How often a step needed an expert, and how often that had to be fetched. Any thread may
        ask, and it never waits."""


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
