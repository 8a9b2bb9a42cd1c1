"""The contract between the engine and a backend's compiled model."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from attrs import frozen

from magnitude.graph.state import Retention
from magnitude.weights.formats import Floats


@frozen
class PageTable:
    """One sequence's pages in one state group.

    Paged and window groups: `pages[i]` holds the positions from `(first + i) * page_tokens`, and
    the table covers every position that the span reads or writes.

    Recurrent groups: `pages[0]` holds the state before the span. The state after its last certain
    token is written there, and the state after tentative token i (from 1) to `pages[i]`.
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
    """One for each of `Plan.pools`."""
    tentative: int = 0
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


class Plan(Protocol):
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
