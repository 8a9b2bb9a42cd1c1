"""Page numbers, their reference counts and the byte budget."""

import heapq
from collections.abc import Iterable

from magnitude.errors import InsufficientMemoryError
from magnitude.interfaces.executor import PagePool
from magnitude.utils.log import size_text


class PageBudget:
    """The bytes that the pages of all pools may take together."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.allocators: list[PageAllocator] = []

    def release_spares(self, wanted: int | None = None) -> bool:
        """Releases all spare pages; given `wanted` bytes, only if they stand in the way."""
        spare = sum(len(each.spares) * each.page_bytes for each in self.allocators)
        if not spare or (wanted is not None and self.used + spare + wanted <= self.limit):
            return False
        for allocator in self.allocators:
            allocator.release_spares()
        return True

    def require(self, count: int) -> None:
        if self.used + count > self.limit:
            raise InsufficientMemoryError(
                f"the cache needs {size_text(count)} more, but {size_text(self.used)} of its "
                f"{size_text(self.limit)} is in use"
            )


class PageAllocator:
    """One pool's pages. A page has memory behind it while something refers to it, or as a spare."""

    def __init__(self, pool: PagePool, budget: PageBudget) -> None:
        self.pool = pool
        self.retention = pool.retention
        self.page_bytes = pool.page_bytes
        self.references: list[int] = []
        self.spares: list[int] = []
        """Free pages that keep their memory, since drafts need large ones for a step at a time."""
        self._budget = budget
        budget.allocators.append(self)
        self._free: list[int] = []

    def take(self) -> int:
        """The lowest free page, which keeps the pages in use dense and mostly in runs."""
        self._budget.require(self.page_bytes)
        page = self.spares.pop() if self.spares else self._commit()
        self.references[page] = 1
        self._budget.used += self.page_bytes
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.references[page] += 1

    def drop(self, pages: Iterable[int], spare: bool = False) -> None:
        for page in pages:
            self.references[page] -= 1
            if not self.references[page]:
                self._budget.used -= self.page_bytes
                (self.spares.append if spare else self._release)(page)
        if not self._budget.used:
            self._budget.release_spares()

    def release_spares(self) -> None:
        while self.spares:
            self._release(self.spares.pop())

    def _commit(self) -> int:
        self._budget.release_spares(self.page_bytes)
        if not self._free:
            self._free.append(len(self.references))
            self.references.append(0)
        self.pool.commit(self._free[0])
        return heapq.heappop(self._free)

    def _release(self, page: int) -> None:
        heapq.heappush(self._free, page)
        self.pool.release(page)
