"""State pages, in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from magnitude.api import PAGE_ENTRIES, KVCache, PagePool, Retention, State


def page_floats(states: Sequence[State]) -> int:
    return sum(PAGE_ENTRIES * s.entry_values if isinstance(s, KVCache) else s.size for s in states)


class Pool(PagePool):
    def __init__(self, retention: Retention, states: Sequence[State]) -> None:
        self.retention = retention
        self.page_bytes = 4 * page_floats(states)
        self._starts = {state: page_floats(states[:index]) for index, state in enumerate(states)}
        self._pages: dict[int, Tensor] = {}

    def commit(self, page: int) -> None:
        # Reading what was never written spoils the result visibly.
        self._pages[page] = torch.full((self.page_bytes // 4,), torch.nan)

    def release(self, page: int) -> None:
        del self._pages[page]

    def copy(self, source: int, target: int) -> None:
        self._pages[target].copy_(self._pages[source])

    def read(self, page: int) -> bytes:
        return self._pages[page].numpy().tobytes()

    def write(self, page: int, data: bytes) -> None:
        self._pages[page].copy_(torch.frombuffer(bytearray(data), dtype=torch.float32))

    def view(self, state: State, page: int) -> Tensor:
        return self._pages[page].narrow(0, self._starts[state], page_floats([state]))
