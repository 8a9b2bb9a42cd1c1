"""Changes one parameter at a time, heaviest kernels first, keeping what wins a race.

Other programs disturb timings, so a candidate is only ever compared with the leader in alternating
runs, and must win clearly. Like kernels mostly want the same choice, so earlier winners go first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from time import monotonic

import numpy as np

from magnitude.api import Choice, Floats, Trial, Tunable, Tuned, notice

ROUNDS = 9
WINNING_RATIO = 0.98
# After this many rounds, give up on a candidate whose time over the leader's is above this.
GIVE_UP = {1: 1.5, 2: 1.1, 4: 1.0}


class _Clock:
    """Stops before the deadline, by assuming that the next trial may be as slow as the slowest."""

    def __init__(self, seconds: float, tick: Callable[[], None]) -> None:
        self._tick = tick
        self._last = monotonic()
        self._deadline = self._last + seconds
        self._longest = 0.0

    def left(self) -> float:
        now = monotonic()
        self._longest, self._last = max(self._longest, now - self._last), now
        self._tick()
        return self._deadline - now - 2 * self._longest

    def set_up(self) -> None:
        """What took the time since the last reading will not happen again."""
        self._last = monotonic()


def search(kernels: Sequence[Tunable], seconds: float, tick: Callable[[], None]) -> list[Tuned]:
    clock = _Clock(seconds, tick)
    costs: dict[Tunable, float] = {}
    for kernel in kernels:
        if clock.left() <= 0:
            break
        with kernel.bench() as compile_trial:
            if not costs:  # On a GPU, the first bench compiles the whole model and fills a cache.
                clock.set_up()
            trial = compile_trial(kernel.default)
            costs[kernel] = min(trial.seconds(), trial.seconds())
    totals: dict[str, float] = defaultdict(float)
    for kernel, cost in costs.items():
        totals[kernel.workload] += cost
    shares = {kernel: cost / totals[kernel.workload] for kernel, cost in costs.items()}
    results = []
    winners: dict[object, Choice] = {}
    for kernel in sorted(shares, key=shares.__getitem__, reverse=True):
        if (left := clock.left()) <= 0:
            break
        reserved = left * (1 - shares[kernel] / sum(shares.values()))
        kind = kernel.workload, *((name, *values) for name, values in kernel.parameters.items())
        results.append(_descend(kernel, winners.get(kind, kernel.default), clock, reserved))
        winners[kind] = results[-1].choice
        del shares[kernel]
    return results


def _descend(kernel: Tunable, likely: Choice, clock: _Clock, reserved: float) -> Tuned:
    with kernel.bench() as compile_trial:
        choice = kernel.default
        leader = default = compile_trial(choice)
        default_seconds = min(default.seconds(), default.seconds())
        expected = default.result()
        tried, rejected, ratio = [choice], 0, 1.0
        while clock.left() > reserved:
            candidates = likely, *_neighbours(kernel, choice)
            candidate = next((c for c in candidates if c not in tried), None)
            if candidate is None:
                break
            tried.append(candidate)
            trial = compile_trial(candidate)
            trial.seconds()
            if not _agrees(trial.result(), expected, kernel.tolerance):
                rejected += 1
                notice(f"Rejected {dict(candidate)} for {kernel.name}: its results are wrong.")
            elif _race(trial, leader, clock) < WINNING_RATIO:
                choice, leader = candidate, trial
        # A fresh race, because the winner of many is partly the luckiest.
        if leader is not default and (ratio := _race(leader, default, clock)) >= 1:
            choice, ratio = kernel.default, 1.0
    return Tuned(
        name=kernel.name,
        key=kernel.key,
        choice=choice,
        default_seconds=default_seconds,
        tuned_seconds=default_seconds * ratio,
        tried=len(tried),
        rejected=rejected,
    )


def _neighbours(kernel: Tunable, choice: Choice) -> Iterator[Choice]:
    """Each parameter's likeliest alternative comes before any parameter's second."""
    for rank in range(max(map(len, kernel.parameters.values()), default=0)):
        for name, values in kernel.parameters.items():
            if rank < len(values):
                yield {**choice, name: values[rank]}


def _race(candidate: Trial, leader: Trial, clock: _Clock) -> float:
    """The candidate's time over the leader's."""
    ratios: list[float] = []
    while len(ratios) < ROUNDS:
        ratios.append(candidate.seconds() / leader.seconds())
        if median(ratios) > GIVE_UP.get(len(ratios), float("inf")) or clock.left() <= 0:
            break
    return median(ratios)


def _agrees(result: Floats, expected: Floats, tolerance: float) -> bool:
    if not np.isfinite(expected).all():  # damaged weights, which the first request will report
        return np.array_equal(np.isfinite(result), np.isfinite(expected))
    return bool(np.abs(result - expected).max() <= tolerance * np.abs(expected).max())
