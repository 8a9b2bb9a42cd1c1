"""Cache pages in the GPU's memory.

Page tables hold addresses, so recorded commands stay valid as slabs of pages come and go.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from magnitude.api import Bytes, InsufficientMemoryError, PageGroup, ceil_div

from ..gpu import GpuPool
from .commands import Memory, Spot
from .driver import Gpu

SLAB_BYTES = 32 << 20
"""Some drivers allow only 4,096 allocations."""
SPARE_SLABS = 2
"""Empty slabs kept while a pool is in use, since a window frees pages as fast as it takes them."""
STAGING_BYTES = 8 << 20


class Pool(GpuPool):
    def __init__(self, gpu: Gpu, group: PageGroup, neighbours: Sequence["Pool"]) -> None:
        """`neighbours` are all pools of the executor, which give up spare slabs when memory
        ends."""
        self.retention, self.page_bytes = group.retention, group.page_bytes
        self._gpu, self._neighbours = gpu, neighbours
        self._slab_pages = ceil_div(SLAB_BYTES, self.page_bytes)
        self._slabs: dict[int, Memory] = {}
        self._users: Counter[int] = Counter()
        self._addresses: dict[int, int] = {}
        self._staging: Memory | None = None

    def commit(self, page: int) -> None:
        slab, index = divmod(page, self._slab_pages)
        if slab not in self._slabs:
            try:
                self._slabs[slab] = self._gpu.allocate(self._slab_pages * self.page_bytes)
            except InsufficientMemoryError:
                for pool in self._neighbours:
                    pool._free_spare(0)
                self._slabs[slab] = self._gpu.allocate(self._slab_pages * self.page_bytes)
        self._users[slab] += page not in self._addresses
        self._addresses[page] = self._slabs[slab].address + index * self.page_bytes

    def release(self, page: int) -> None:
        del self._addresses[page]
        self._users[page // self._slab_pages] -= 1
        if not self._users[page // self._slab_pages]:
            self._free_spare(SPARE_SLABS if self._addresses else 0)

    def copy(self, source: int, target: int) -> None:
        spots = self._spot(source), self._spot(target)
        with self._gpu.once() as commands:
            commands.copy(*spots, self.page_bytes)

    def start_read(self, pages: Sequence[int], rows: Bytes) -> Callable[[], None]:
        spots = [*map(self._spot, pages)]

        def finish() -> None:
            for staged in self._staged(spots, rows):
                with self._gpu.once(wait=True) as commands:
                    for spot, staging, _ in staged:
                        commands.copy(spot, staging, self.page_bytes)
                for _, staging, row in staged:
                    row[:] = staging.memory.bytes[staging.offset :][: len(row)]

        return finish

    def start_write(self, pages: Sequence[int], rows: Bytes) -> Callable[[], None]:
        spots = [*map(self._spot, pages)]

        def finish() -> None:
            for staged in self._staged(spots, rows):
                for _, staging, row in staged:
                    staging.memory.bytes[staging.offset :][: len(row)] = row
                with self._gpu.once(wait=True) as commands:
                    for spot, staging, _ in staged:
                        commands.copy(staging, spot, self.page_bytes)

        return finish

    def table(self, pages: Sequence[int]) -> "array[int]":
        try:
            return array("i", array("Q", map(self._addresses.__getitem__, pages)).tobytes())
        except KeyError:
            raise ValueError("a page table has a page that is not committed") from None

    def close(self) -> None:
        self._addresses.clear()
        self._users.clear()
        self._free_spare(0)
        if self._staging:
            self._gpu.free(self._staging)
            self._staging = None

    def _spot(self, page: int) -> Spot:
        if page not in self._addresses:
            raise ValueError(f"page {page} is not committed")
        slab, index = divmod(page, self._slab_pages)
        return Spot(self._slabs[slab], index * self.page_bytes)

    def _staged(self, spots: list[Spot], rows: Bytes) -> Iterator[list[tuple[Spot, Spot, Bytes]]]:
        """Each page's spot, staging memory and row, as many at a time as can be staged. Every
        submission waits behind the steps in the queue, so there should be few."""
        size, count = self.page_bytes, max(1, STAGING_BYTES // self.page_bytes)
        self._staging = self._staging or self._gpu.allocate(count * size, mapped=True)
        places = [Spot(self._staging, index * size) for index in range(min(count, len(spots)))]
        for first in range(0, len(spots), count):
            yield list(zip(spots[first:], places, rows[first:], strict=False))

    def _free_spare(self, kept: int) -> None:
        if spare := sorted(slab for slab in self._slabs if not self._users[slab])[kept:]:
            self._gpu.free(*map(self._slabs.pop, spare))
