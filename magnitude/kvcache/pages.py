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

    @property
    def spare_bytes(self) -> int:
        return sum(len(each.spares) * each.page_bytes for each in self.allocators)

    def release_spares(self, kept: int = 0) -> bool:
        """Releases spare pages until they take at most `kept` bytes, and says if it had to."""
        excess = had_more = self.spare_bytes - kept
        for allocator in self.allocators:
            while excess > 0 and allocator.spares:
                allocator.release(allocator.spares.pop())
                excess -= allocator.page_bytes
        return had_more > 0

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
        """A heap of free pages that keep their memory, since they are likely to be taken again soon
        and a GPU is slow to map and unmap it."""
        self._budget = budget
        budget.allocators.append(self)
        self._free: list[int] = []

    def take(self) -> int:
        """The lowest free page, which keeps the pages in use dense and mostly in runs."""
        self._budget.require(self.page_bytes)
        page = heapq.heappop(self.spares) if self.spares else self._commit()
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
                if spare:
                    heapq.heappush(self.spares, page)
                else:
                    self.release(page)
        if not self._budget.used:
            self._budget.release_spares()

    def release(self, page: int) -> None:
        """Gives back the memory of a page that is free."""
        heapq.heappush(self._free, page)
        self.pool.release(page)

    def _commit(self) -> int:
        budget = self._budget
        budget.release_spares(budget.limit - budget.used - self.page_bytes)
        if not self._free:
            self._free.append(len(self.references))
            self.references.append(0)
        try:
            self.pool.commit(self._free[0])
        except InsufficientMemoryError:  # A device may fill before the budget does.
            if not budget.release_spares():
                raise
            self.pool.commit(self._free[0])
        return heapq.heappop(self._free)
