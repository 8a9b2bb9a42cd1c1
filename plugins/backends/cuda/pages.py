"""Cache pages in the GPU's memory.

A pool reserves addresses for all it could ever hold, so recorded graphs stay valid, and maps
memory behind them a slab at a time.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from magnitude.api import Bytes, InsufficientMemoryError, PageGroup, round_up

from ..gpu import GpuPool
from .driver import Gpu

SLAB_BYTES = 16 << 20
SPARE_SLABS = 8
"""Empty slabs kept while a pool is in use, since a window frees pages as fast as it takes them."""
STAGING_BYTES = 4 << 20


class Pool(GpuPool):
    def __init__(self, gpu: Gpu, group: PageGroup, neighbours: Sequence["Pool"]) -> None:
        """`neighbours` are all pools of the executor, which give up spare slabs when memory
        ends."""
        self._neighbours = neighbours
        self.retention, self.page_bytes = group.retention, group.page_bytes
        self.committed: set[int] = set()
        self._gpu = gpu
        self._reserved = round_up(gpu.memory()[1], SLAB_BYTES)
        self.address = gpu.reserve(self._reserved)
        self._users: Counter[int] = Counter()
        """How many pages touch each mapped slab."""
        self._spare: set[int] = set()
        self._staging = gpu.allocate_host(STAGING_BYTES)

    def commit(self, page: int) -> None:
        if (page + 1) * self.page_bytes > self._reserved:
            raise InsufficientMemoryError("the cache is larger than the GPU's memory")
        slabs = self._slabs(page)
        self._gpu.enter()
        try:
            self._map(slabs)
        except InsufficientMemoryError:
            for pool in self._neighbours:
                pool._unmap_spare(0)
            self._map(slabs)
        self._users.update(slabs)
        self._spare.difference_update(slabs)
        self.committed.add(page)

    def release(self, page: int) -> None:
        self.committed.remove(page)
        self._users.subtract(self._slabs(page))
        self._spare.update(slab for slab in self._slabs(page) if not self._users[slab])
        self._unmap_spare(SPARE_SLABS if self.committed else 0)

    def copy(self, source: int, target: int) -> None:
        self._gpu.enter()
        self._gpu.copy(self._at(target), self._at(source), self.page_bytes)

    def start_read(self, pages: Sequence[int], rows: Bytes) -> Callable[[], None]:
        def download(part: Bytes, address: int, staging: Bytes) -> None:
            self._gpu.copy_aside(staging.ctypes.data, address, part.size)
            part[:] = staging

        return self._start(pages, rows, download)

    def start_write(self, pages: Sequence[int], rows: Bytes) -> Callable[[], None]:
        def upload(part: Bytes, address: int, staging: Bytes) -> None:
            staging[:] = part
            self._gpu.copy_aside(address, staging.ctypes.data, part.size)

        return self._start(pages, rows, upload)

    def table(self, pages: Sequence[int]) -> "array[int]":
        if not self.committed.issuperset(pages):
            raise ValueError("a page table has a page that is not committed")
        return array("i", pages)

    def close(self) -> None:
        self.committed.clear()
        self._spare = set(self._users)
        self._unmap_spare(0)
        self._gpu.unreserve(self.address, self._reserved)
        self._gpu.free_host(self._staging)

    def _start(
        self, pages: Sequence[int], rows: Bytes, move: Callable[[Bytes, int, Bytes], None]
    ) -> Callable[[], None]:
        """The copies wait for the steps so far, and then run beside later ones. Neighbouring pages
        share a copy, since after each this thread must win the GIL back from the engine."""
        gpu, addresses = self._gpu, [*map(self._at, pages)]
        gpu.enter()
        so_far = gpu.mark(sleeps=True)
        most, firsts = STAGING_BYTES // self.page_bytes, [0]
        for index in range(1, len(pages)):
            if pages[index] != pages[index - 1] + 1 or index - firsts[-1] >= most:
                firsts.append(index)

        def finish() -> None:
            gpu.enter()
            gpu.wait(so_far)
            for first, end in pairwise([*firsts, len(pages)] if pages else ()):
                for at in range(0, self.page_bytes, STAGING_BYTES):
                    part = rows[first:end, at : at + STAGING_BYTES]
                    staging = self._staging[: part.size].reshape(part.shape)
                    move(part, addresses[first] + at, staging)

        return finish

    def _at(self, page: int) -> int:
        if page not in self.committed:
            raise ValueError(f"page {page} is not committed")
        return self.address + page * self.page_bytes

    def _slabs(self, page: int) -> range:
        start = page * self.page_bytes
        return range(start // SLAB_BYTES, (start + self.page_bytes - 1) // SLAB_BYTES + 1)

    def _map(self, slabs: range) -> None:
        for slab in slabs:
            if slab not in self._users:
                self._gpu.map(self.address + slab * SLAB_BYTES, SLAB_BYTES)
                self._users[slab] = 0
                self._spare.add(slab)

    def _unmap_spare(self, kept: int) -> None:
        if len(self._spare) <= kept:
            return
        self._gpu.enter()
        self._gpu.synchronize()  # a step that was started ahead may still use them
        for slab in sorted(self._spare)[kept:]:
            self._gpu.unmap(self.address + slab * SLAB_BYTES, SLAB_BYTES)
            self._spare.remove(slab)
            del self._users[slab]
