"""Hands out the lowest free ranges of a memory."""

import math


class Space:
    def __init__(self, limit: float = math.inf) -> None:
        self.peak = 0
        self._limit = limit
        self._ends: dict[int, int] = {}

    def take(self, size: int, always: bool = False) -> int | None:
        """The range's start, or None if it would pass the limit and need not `always` be had."""
        start = 0
        for other in sorted(self._ends):
            if other - start >= size:
                break
            start = self._ends[other]
        if start + size > self._limit and not always:
            return None
        self._ends[start] = start + size
        self.peak = max(self.peak, start + size)
        return start

    def give_back(self, start: int) -> None:
        del self._ends[start]
