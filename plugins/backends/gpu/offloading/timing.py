"""Measures what it costs to serve a layer's misses in one way."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from statistics import median

from magnitude.api import Experts

from .policy import Cost
from .store import ExpertStore

_ROUNDS, _ROWS = 7, 16
Serve = Callable[[Sequence[int], int], None]
"""Takes the missing experts and the tokens that chose each, and returns when they are served."""


class Timer:
    def __init__(self, experts: Experts, store: ExpertStore) -> None:
        self._experts, self._store = experts, store
        # Each round takes other experts, which the CPU's caches do not hold yet.
        self._numbers = cycle(range(experts.count))

    def cost(self, serve: Serve, most: int, by_token: bool = False) -> Cost:
        most = min(most, self._experts.count)
        one, several = self._seconds(serve, 1, 1), self._seconds(serve, most, 1)
        # Noise must not make further experts seem free.
        each = max((several - one) / max(most - 1, 1), several / most / 4)
        further = max(self._seconds(serve, most, _ROWS) - several, 0) if by_token else 0
        return Cost(max(one - each, 0), each, further / most / (_ROWS - 1))

    def _seconds(self, serve: Serve, count: int, rows: int) -> float:
        samples = []
        for _ in range(_ROUNDS):
            self._store.provide(self._experts, numbers := [*islice(self._numbers, count)])
            started = time.perf_counter()
            serve(numbers, rows)
            samples.append(time.perf_counter() - started)
        return median(samples)
