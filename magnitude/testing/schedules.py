"""The ways in which an engine may feed one sequence to an executor. All must give the same
outputs."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from magnitude.interfaces.executor import Executor
from magnitude.kvcache.state import PageStore, SequenceState
from magnitude.testing.comparison import require, row_errors
from magnitude.weights.formats import Floats

ODD_SIZES = (7, 1, 13, 2, 29, 3, 5)


@frozen
class Feed:
    """One sequence's share of a step."""

    state: SequenceState
    count: int
    outputs: int | None = None
    """None means every token."""
    speculative: int = 0
    wrong: int = 0
    """How many of the last tokens are replaced by others, whose outputs are not recorded."""


class Feeder:
    """Feeds the tokens to any number of sequences, and records each output with its position."""

    def __init__(self, executor: Executor, tokens: Sequence[int]) -> None:
        self.executor = executor
        self.tokens = [int(token) for token in tokens]
        self.store = PageStore(executor.pools, 2**62)
        self.positions: list[int] = []
        self._rows: dict[str, list[Floats]] = defaultdict(list)
        self._others = self.tokens[1:] + self.tokens[:1]

    @property
    def outputs(self) -> dict[str, Floats]:
        """One row for each of `positions`."""
        return {name: np.concatenate(rows) for name, rows in self._rows.items()}

    def left(self, state: SequenceState) -> int:
        return len(self.tokens) - state.length

    def step(self, *feeds: Feed) -> None:
        recorded: list[int] = []
        spans, total = [], 0
        for feed in feeds:
            start, end = feed.state.length, feed.state.length + feed.count
            right = end - feed.wrong
            outputs = feed.count if feed.outputs is None else feed.outputs
            tokens = self.tokens[start:right] + self._others[right:end]
            spans.append(feed.state.extend(tokens, outputs, feed.speculative))
            self.positions += range(end - outputs, right)
            recorded += range(total, total + outputs - feed.wrong)
            total += outputs
        for name, rows in self.executor.run(spans).items():
            require(len(rows) == total, f"a step gave {len(rows)} rows of {name}, not {total}")
            self._rows[name].append(rows[recorded])

    def advance(self, state: SequenceState, end: int, sizes: Sequence[int]) -> None:
        for size in cycle(sizes):
            if state.length >= end:
                return
            self.step(Feed(state, min(size, self.executor.max_outputs, end - state.length)))

    def finish(self, state: SequenceState, sizes: Sequence[int] = ODD_SIZES) -> None:
        self.advance(state, len(self.tokens), sizes)
        state.release()

    def stray(self, state: SequenceState) -> None:
        """Write other tokens, which must not reach any sequence that shared its pages."""
        if count := min(self.left(state), self.executor.max_rows, 9):
            self.step(Feed(state, count, outputs=0, wrong=count))
        state.release()


def one_pass(run: Feeder) -> None:
    run.finish(run.store.sequence(), [run.executor.max_outputs])


def few_outputs(run: Feeder) -> None:
    """As a prompt is read: long chunks, with outputs for no token or for the last few."""
    state, executor = run.store.sequence(), run.executor
    if first := min(len(run.tokens) // 8, executor.max_rows):
        run.step(Feed(state, first, outputs=0))
    while count := min(run.left(state), executor.max_rows):
        run.step(Feed(state, count, outputs=min(3, count, executor.max_outputs)))
    state.release()


def odd_chunks(run: Feeder) -> None:
    run.finish(run.store.sequence())


def token_by_token(run: Feeder) -> None:
    run.finish(run.store.sequence(), [1])


def batched(run: Feeder) -> None:
    """Ragged steps of two sequences at different positions, and a third with other tokens."""
    ahead, other, behind = states = [run.store.sequence() for _ in range(3)]
    run.advance(ahead, len(run.tokens) // 3, ODD_SIZES)
    share = max(run.executor.max_outputs // 3, 1)
    for sizes in cycle([(5, 3, 1), (1, 1, 1), (1, 18, 11), (17, 2, 6), (1, 1, 1), (2, 9, 19)]):
        feeds = [
            Feed(state, count, outputs=1, wrong=count) if state is other else Feed(state, count)
            for state, size in zip(states, sizes, strict=True)
            if (count := min(size, share, run.left(state)))
        ]
        if not feeds:
            break
        run.step(*feeds[: run.executor.max_outputs])
    for state in (ahead, other, behind):
        state.release()


def long_batches(run: Feeder) -> None:
    """Prompts, a decoding sequence and a draft in one step, with an output here and there."""
    executor, length = run.executor, len(run.tokens)
    states = [run.store.sequence() for _ in range(min(4, executor.max_outputs, executor.max_rows))]
    share = executor.max_rows // len(states)
    for sizes in [(length // 2, 1, length - 20, 37), (length // 2, 70, 1, length // 2)]:
        feeds = [
            Feed(
                state, count, min(count, executor.max_outputs // len(states)), min(index, count - 1)
            )
            for index, (state, size) in enumerate(zip(states, sizes, strict=False))
            if (count := min(size, share, run.left(state))) > 0
        ]
        if feeds:
            run.step(*feeds)
    for state in states:
        state.release()


def forked(run: Feeder) -> None:
    parent = run.store.sequence()
    run.advance(parent, len(run.tokens) // 2, ODD_SIZES)
    child, strayer = parent.fork(), parent.fork()
    run.advance(parent, min(parent.length + 3, len(run.tokens)), [3])
    run.stray(strayer)
    run.finish(child)
    run.finish(parent)


def restored(run: Feeder) -> None:
    state = run.store.sequence()
    run.advance(state, len(run.tokens) * 2 // 3, ODD_SIZES)
    snapshot = state.snapshot()
    run.finish(state)
    run.stray(run.store.restore(snapshot))
    state = run.store.restore(snapshot)
    snapshot.release()
    run.finish(state)


def rolled_back(run: Feeder) -> None:
    """As drafts are verified: each step keeps none, some or all of its speculative tokens."""
    state = run.store.sequence()
    for certain, accepted, rejected in cycle(
        [(1, 0, 4), (1, 2, 3), (9, 1, 1), (1, 5, 0), (2, 0, 7), (14, 3, 2)]
    ):
        if not (room := min(run.left(state), run.executor.max_outputs)):
            break
        kept = min(certain + accepted, room)
        count = min(kept + rejected, room)
        run.step(Feed(state, count, speculative=count - min(certain, kept), wrong=count - kept))
        state.keep(kept)
    state.release()


SCHEDULES: Mapping[str, Callable[[Feeder], None]] = {
    "in one pass": one_pass,
    "with few outputs": few_outputs,
    "in odd chunks": odd_chunks,
    "token by token": token_by_token,
    "batched with other sequences": batched,
    "after a fork": forked,
    "after a snapshot and restore": restored,
    "after rolling back": rolled_back,
    "in long batches": long_batches,
}


def check_schedules(
    executor: Executor,
    tokens: Sequence[int],
    expected: Mapping[str, Floats],
    tolerances: Mapping[str, float],
    *,
    set_aside: NDArray[np.bool_] | None = None,
    typical: bool = False,
) -> float:
    """Compare each named output under every schedule. Returns the worst relative error."""
    worst = 0.0
    for label, schedule in SCHEDULES.items():
        run = Feeder(executor, tokens)
        schedule(run)
        outputs = run.outputs
        for name, rows in expected.items():
            require(name in outputs, f"the executor has no output named {name}")
            errors = row_errors(outputs[name], rows[run.positions], typical)
            tolerance = tolerances[name]
            if set_aside is not None:
                errors[set_aside[run.positions]] = 0
            wrong = [run.positions[row] for row in np.flatnonzero(errors > tolerance)]
            require(
                not wrong,
                f"{name}, {label}: relative error {errors.max():.2g} exceeds {tolerance:.2g} in "
                f"{len(wrong)} of {len(errors)} rows, from position {min(wrong, default=0)}",
            )
            worst = max(worst, float(errors.max()))
    return worst
