"""Cache pages in host memory."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from magnitude.api import (
    PAGE_ENTRIES,
    Bytes,
    KVCache,
    KVFormat,
    PageGroup,
    PagePool,
    Retention,
    State,
    round_up,
)

from .memory import allocate

SLAB_BYTES = 16 << 20


def state_bytes(state: State, kv: KVFormat) -> int:
    """One layer's part of a page. For a cache, that is a `HeadPage` (kernels/page.h) a head."""
    if not isinstance(state, KVCache):
        return round_up(4 * state.size, 64)
    rest = state.key_dim - (state.value_dim if state.latent else 0)
    bits = round_up(rest, 16) * kv.key_bits + round_up(state.value_dim, 16) * kv.value_bits_in(
        state
    )
    return state.heads * PAGE_ENTRIES * (bits // 8 + (4 if kv.value_bits < 16 else 0))


class Pool(PagePool):
    """A page holds its layers one after another. Pages come from slabs, large enough for huge
    pages, and a slab goes back to the system with its last page."""

    def __init__(self, retention: Retention, states: Sequence[State], kv: KVFormat) -> None:
        group = PageGroup(0, retention, {state: state_bytes(state, kv) for state in states})
        self.retention, self.page_bytes, self.offsets = retention, group.page_bytes, group.offsets
        self.addresses: dict[int, int] = {}
        self._slab_pages = max(1, SLAB_BYTES // self.page_bytes)
        self._slabs: dict[int, Bytes] = {}

    def commit(self, page: int) -> None:
        slab = page // self._slab_pages
        if slab not in self._slabs:
            self._slabs[slab] = allocate(self._slab_pages * self.page_bytes)
        self.addresses[page] = self._bytes(page).ctypes.data

    def release(self, page: int) -> None:
        del self.addresses[page]
        slab = page // self._slab_pages
        neighbours = range(slab * self._slab_pages, (slab + 1) * self._slab_pages)
        if self.addresses.keys().isdisjoint(neighbours):
            del self._slabs[slab]

    def copy(self, source: int, target: int) -> None:
        self._bytes(target)[:] = self._bytes(source)

    def read(self, page: int) -> bytes:
        return self._bytes(page).tobytes()

    def write(self, page: int, data: bytes) -> None:
        self._bytes(page)[:] = np.frombuffer(data, np.uint8)

    def start_read(self, pages: Sequence[int], rows: Bytes) -> Callable[[], None]:
        return partial(_copy_each, rows, [*map(self._bytes, pages)])

    def start_write(self, pages: Sequence[int], rows: Bytes) -> Callable[[], None]:
        return partial(_copy_each, [*map(self._bytes, pages)], rows)

    def _bytes(self, page: int) -> Bytes:
        slab, index = divmod(page, self._slab_pages)
        return self._slabs[slab][index * self.page_bytes : (index + 1) * self.page_bytes]


def _copy_each(targets: Iterable[Bytes], sources: Iterable[Bytes]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target[:] = source
