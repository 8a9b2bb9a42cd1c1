"""Places buffers in a workspace, or in shared memory."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

_Place = TypeVar("_Place", bound=Hashable)


class Ranges:
    """Hands out the lowest free ranges of a memory."""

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


def place_buffers(
    uses: Sequence[Sequence[_Place]], size_of: Callable[[_Place], int]
) -> tuple[int, dict[_Place, int]]:
    """A workspace's bytes and each buffer's offset, given the buffers in use at each moment.
    A buffer is taken from the first moment that names it to the last."""
    last = {place: index for index, places in enumerate(uses) for place in places}
    memory, offsets = Ranges(), dict[_Place, int]()
    for index, places in enumerate(uses):
        for place in places:
            if place not in offsets:
                offsets[place] = memory.take(size_of(place)) or 0
        for place in dict.fromkeys(places):
            if last[place] == index:
                memory.give_back(offsets[place])
    return memory.peak, offsets
