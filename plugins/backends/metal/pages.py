"""State on the device. Every layer has arrays of its own, which a step replaces by new ones.

MLX gives a result its input's memory only if nothing else refers to that input: no Python name, no
other op, and no command that has yet to end. Otherwise it copies, silently. So no method here
returns with work under way, and none reads an array and updates it in one evaluation.
"""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from magnitude.api import PAGE_ENTRIES, KVCache, KVFormat, PagePool, Retention, State

from .entries import entry_of
from .runtime import Runtime

SPARE_BYTES = 128 << 20
"""The most by which a pool of caches grows at once. It shrinks when twice that much is unused."""


def state_bytes(state: State, kv: KVFormat) -> int:
    if isinstance(state, KVCache):
        return 4 * state.heads * PAGE_ENTRIES * entry_of(state, kv).words
    return 4 * state.size


def _split(data: bytes, sizes: Sequence[int]) -> list[NDArray[np.uint32]]:
    if len(data) != sum(sizes):
        raise ValueError(f"a page has {sum(sizes)} bytes, not {len(data)}")
    return np.split(np.frombuffer(data, np.uint32), [n // 4 for n in accumulate(sizes[:-1])])


class CachePool(PagePool):
    """Pages lie in slots of each layer's array. Slot 0 is no page: its first entry stays zero, and
    its second takes the writes of tokens that make no entry."""

    def __init__(
        self, runtime: Runtime, retention: Retention, caches: Sequence[KVCache], kv: KVFormat
    ) -> None:
        self.retention = retention
        self.heads = sorted({cache.heads for cache in caches})
        self.arrays: dict[KVCache, mx.array] = {}
        self.slots: dict[int, int] = {}
        self.capacity = 0
        self.moves = 0
        """Counts the times that a page may have changed its slot."""
        self.others: Sequence[CachePool] = ()
        """Pools under the same budget, whose unused memory this one may need."""
        self._runtime = runtime
        self._sizes = {cache: state_bytes(cache, kv) for cache in caches}
        self._free: list[int] = []
        self.page_bytes = sum(self._sizes.values())

    def commit(self, page: int) -> None:
        if not self._free:
            for other in self.others:
                other.trim()
            self._resize()
        self.slots[page] = self._free.pop()

    def release(self, page: int) -> None:
        self._free.append(self.slots.pop(page))
        self.moves += 1
        if not self.slots:
            self.close()

    def trim(self) -> None:
        """Called before a step, so that releasing many pages moves the others only once."""
        if len(self._free) > 2 * self._most_spare:
            self._resize()

    def copy(self, source: int, target: int) -> None:
        with self._runtime.entered():
            self._put(target, self._take(source))

    def read(self, page: int) -> bytes:
        with self._runtime.entered():
            return b"".join(np.array(part).tobytes() for part in self._take(page))

    def write(self, page: int, data: bytes) -> None:
        with self._runtime.entered():
            self._put(page, [mx.array(part) for part in _split(data, [*self._sizes.values()])])

    def close(self) -> None:
        with self._runtime.entered():
            self._runtime.settle()
            self.arrays, self.slots, self._free, self.capacity = {}, {}, [], 0
            mx.clear_cache()

    @property
    def _most_spare(self) -> int:
        return max(SPARE_BYTES // self.page_bytes, 1)

    def _take(self, page: int) -> list[mx.array]:
        """Gathered, since a slice would go on referring to the whole."""
        slot = mx.array([self.slots[page]])
        parts = [array.reshape(self.capacity, -1)[slot] for array in self.arrays.values()]
        mx.eval(parts)
        self._runtime.settle()
        return parts

    def _put(self, page: int, parts: Sequence[mx.array]) -> None:
        self._runtime.settle()
        for cache, part in zip(self.arrays, parts, strict=True):
            rows, slot = cache.heads * PAGE_ENTRIES, self.slots[page]
            self.arrays[cache][slot * rows : (slot + 1) * rows] = part.reshape(rows, -1)
        mx.eval(self.arrays)
        self._runtime.settle()

    def _resize(self) -> None:
        """Moves the pages to the first slots of new arrays, with a layer at a time held twice."""
        used = len(self.slots) + 1
        capacity = used + min(max(used, 4), self._most_spare)
        vacant = iter(slot for slot in self._free if slot < used)
        slots = {page: slot if slot < used else next(vacant) for page, slot in self.slots.items()}
        sources = np.zeros(capacity, np.uint32)
        sources[list(slots.values())] = list(self.slots.values())
        with self._runtime.entered():
            try:
                for cache in self._sizes:
                    self._move(cache, sources)
            except Exception:
                self._undo(slots)
                raise
            finally:
                mx.clear_cache()
        self.slots, self.capacity = slots, capacity
        self._free = list(range(capacity - 1, used - 1, -1))
        self.moves += 1

    def _move(self, cache: KVCache, sources: NDArray[np.uint32]) -> None:
        rows, words = cache.heads * PAGE_ENTRIES, self._sizes[cache] // 4
        old = self.arrays[cache] if cache in self.arrays else mx.zeros(words, mx.uint32)
        new = old.reshape(-1, words)[mx.array(sources)].reshape(len(sources) * rows, -1)
        mx.eval(new)
        self._runtime.settle()
        self.arrays[cache] = new

    def _undo(self, slots: dict[int, int]) -> None:
        if not self.capacity:
            self.arrays = {}
        sources = np.zeros(self.capacity, np.uint32)
        sources[list(self.slots.values())] = list(slots.values())
        for cache, array in list(self.arrays.items()):
            if array.nbytes != self.capacity * self._sizes[cache]:
                self._move(cache, sources)


class RecurrentPool(PagePool):
    """A page is an array for each layer. Steps never change one, so copies share them."""

    def __init__(self, runtime: Runtime, retention: Retention, sizes: dict[State, int]) -> None:
        self.retention = retention
        self.page_bytes = sum(sizes.values())
        self.pages: dict[int, dict[State, mx.array]] = {}
        self._runtime, self._sizes = runtime, sizes
        with runtime.entered():
            by_size = {n: mx.array(np.zeros(n // 4, np.float32)) for n in set(sizes.values())}
        self.zeros = {state: by_size[size] for state, size in sizes.items()}

    def commit(self, page: int) -> None:
        self.pages[page] = dict(self.zeros)

    def release(self, page: int) -> None:
        del self.pages[page]

    def copy(self, source: int, target: int) -> None:
        self.pages[target] = dict(self.pages[source])

    def read(self, page: int) -> bytes:
        with self._runtime.entered():
            return b"".join(np.array(part).tobytes() for part in self.pages[page].values())

    def write(self, page: int, data: bytes) -> None:
        parts = zip(self._sizes, _split(data, [*self._sizes.values()]), strict=True)
        with self._runtime.entered():
            self.pages[page] = {state: mx.array(part.view(np.float32)) for state, part in parts}

    def close(self) -> None:
        self.pages, self.zeros = {}, {}


Pool = CachePool | RecurrentPool


def new_pool(runtime: Runtime, retention: Retention, states: Sequence[State], kv: KVFormat) -> Pool:
    if caches := [state for state in states if isinstance(state, KVCache)]:
        return CachePool(runtime, retention, caches, kv)
    return RecurrentPool(runtime, retention, {state: state_bytes(state, kv) for state in states})
