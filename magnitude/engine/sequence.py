"""What the scheduler knows of a request: its tokens, its other inputs, and their cache keys."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from operator import itemgetter
from typing import Any

import numpy as np
from attrs import define, evolve, field, frozen

from magnitude.errors import InsufficientMemoryError
from magnitude.graph.ops import MAX_NGRAM
from magnitude.interfaces.executor import Span, pending_token
from magnitude.kvcache.radix_tree import Keys, as_keys
from magnitude.kvcache.state import SequenceState, Snapshot
from magnitude.weights.formats import Floats


def token_array(tokens: Iterable[int] = ()) -> "array[int]":
    """Each pass over a list of 200,000 ids takes milliseconds, and so does the garbage collector's.
    An array is copied and read at the speed of memory."""
    return array("i", tokens)


class NoRoomForInput(InsufficientMemoryError):
    """Work on an input cannot start until the running sequences leave `size` bytes free."""

    def __init__(self, message: str, size: int = 0) -> None:
        super().__init__(message)
        self.size = size


@frozen(kw_only=True, eq=False)
class RowInput:
    """Rows of one of `Graph.inputs`, such as an image's embeddings or their positions."""

    name: str
    positions: range
    """Where in the sequence they belong. This may reach past the prompt."""
    rows: Callable[[range], Floats]
    """Gives the rows for some of `positions`. It is never asked for those that are cached."""
    digest: bytes = b""
    """Identifies the rows' content to the prefix cache, unless the keys so far settle that."""
    pending: "Callable[[], Future[Any]] | None" = None
    """For rows that take long to make: starts on them, if need be. The sequence waits for that.
    It may raise `NoRoomForInput`."""
    bidirectional: bool = False
    """Its positions all see each other, so they are computed in a span of their own."""


@define(eq=False)
class TokenSequence:
    """Tokens to compute. After a step that reaches their end, its job appends or removes some."""

    tokens: "array[int]" = field(converter=token_array)
    wanted: int
    """The first position whose output is still needed. Earlier ones only build state."""
    origin: Snapshot | None = None
    """State for a prefix of `tokens[:wanted]`. It is borrowed, and recomputed if released."""
    boundaries: Sequence[int] | None = None
    """The request's boundaries. With None, it neither uses the prefix cache nor adds to it."""
    inputs: Sequence[RowInput] = ()
    state: SequenceState | None = field(default=None, init=False)
    """Its pages, or None while it waits."""
    draft: Sequence[int] = field(default=(), init=False)
    """The draft that the last step computed after `tokens`, until its job accepts or rejects it."""
    cached: int | None = field(default=None, init=False)
    """How many tokens its state held when it first ran."""
    diverged_at: int | None = field(default=None, init=False)
    wants_snapshot: bool = field(default=False, init=False)
    """Whether its output has just passed a place from which the next prompt may resume."""

    def expect_token(self, row: int) -> None:
        """Append the token that the step in flight is sampling from that output row."""
        self.tokens.append(pending_token(row))

    def extend(self, tokens: Sequence[int], outputs: int, speculative: int = 0) -> Span:
        """Its state's next span."""
        state = self.state
        assert state
        state.recent = self.tokens[max(state.length - MAX_NGRAM, 0) : state.length]
        return state.extend(tokens, outputs, speculative)

    def keys(self, length: int) -> Keys:
        """What the prefix cache knows the first positions by. A key is the token's id, unless the
        position has inputs: then it is a negative number that also stands for their content."""
        keys = as_keys(self.tokens[:length])
        for each, own in self._inputs_within(0, length):
            if not each.digest:
                continue
            stream = hashlib.shake_128(each.name.encode() + b"\0" + each.digest)
            keys[own.start : own.stop] += np.frombuffer(stream.digest(8 * len(own)), keys.dtype)
            keys[own.start : own.stop] |= np.iinfo(keys.dtype).min
        return keys

    def awaited(self, start: int, end: int) -> "tuple[int, Future[Any] | None]":
        """How far from `start` the inputs are ready, and the work that the next position awaits.
        All that `end` needs is started."""
        jobs = [
            (own.start, each.pending())
            for each, own in self._inputs_within(start, end)
            if each.pending
        ]
        return min(
            ((at, job) for at, job in jobs if not job.done()),
            key=itemgetter(0),
            default=(end, None),
        )

    def whole_span(self, start: int) -> int:
        """How many tokens from `start` must be one bidirectional span, or 0. A cached prefix may
        end within one, since the entries that it holds were computed with the rest in sight."""
        blocks = (each.positions for each in self.inputs if each.bidirectional)
        return next((block.stop - start for block in blocks if start in block), 0)

    def causal_end(self, start: int, end: int) -> int:
        """Where a span from `start` to at most `end` must stop, short of a bidirectional one."""
        within = self._inputs_within(start, end)
        return min((own.start for each, own in within if each.bidirectional), default=end)

    def past_content(self, at: int) -> int:
        """`at`, or the end of the image around it, since no other prompt parts from this within
        an input that has a digest."""
        around = (each.positions for each in self.inputs if each.digest)
        return next((own.stop for own in around if own.start < at < own.stop), at)

    def with_inputs(self, span: Span, widths: Mapping[str, int]) -> Span:
        """Adds to its span the rows of its inputs, which must be among the model's `widths`."""
        start, end = span.start, span.start + len(span.tokens)
        if not (within := [*self._inputs_within(start, end)]):
            return span
        inputs: dict[str, Floats] = {}
        counts = Counter(each.name for each, _ in within)
        for each, own in within:
            if (rows := each.rows(own)).shape != (len(own), widths.get(each.name)):
                raise ValueError(f"the model has no input named {each.name} of that shape")
            if counts[each.name] == 1 and len(own) == end - start:  # An image's are megabytes.
                inputs[each.name] = np.ascontiguousarray(rows, np.float32)
                continue
            if each.name not in inputs:
                inputs[each.name] = np.zeros((end - start, widths[each.name]), np.float32)
            inputs[each.name][own.start - start : own.stop - start] += rows
        whole = self.whole_span(start)
        if end != (start + whole if whole else self.causal_end(start, end)):
            raise ValueError("tokens that see each other need a span of their own")
        return evolve(span, inputs=inputs, bidirectional=bool(whole))

    def _inputs_within(self, start: int, end: int) -> Iterator[tuple[RowInput, range]]:
        for each in self.inputs:
            if own := range(max(start, each.positions.start), min(end, each.positions.stop)):
                yield each, own
