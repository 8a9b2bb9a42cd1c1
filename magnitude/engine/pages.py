"""Page numbers, their reference counts and the byte budget."""

import heapq
from collections.abc import Iterable

from magnitude.errors import InsufficientMemoryError
from magnitude.plan import PagePool
from magnitude.report import size_text


class Budget:
    """The bytes that the pages of all pools may take together."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    def require(self, count: int) -> None:
        if self.used + count > self.limit:
            raise InsufficientMemoryError(
                f"the cache needs {size_text(count)} more, but {size_text(self.used)} of its "
                f"{size_text(self.limit)} is in use"
            )


class PageAllocator:
    """One pool's pages. A page has memory behind it exactly while something refers to it."""

    def __init__(self, pool: PagePool, budget: Budget) -> None:
        self.pool = pool
        self.retention = pool.retention
        self.page_bytes = pool.page_bytes
        self.references: list[int] = []
        self._budget = budget
        self._free: list[int] = []

    def take(self) -> int:
        """The lowest free page, which keeps the pages in use dense and mostly in runs."""
        self._budget.require(self.page_bytes)
        if not self._free:
            self._free.append(len(self.references))
            self.references.append(0)
        self.pool.commit(self._free[0])
        page = heapq.heappop(self._free)
        self.references[page] = 1
        self._budget.used += self.page_bytes
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.references[page] += 1

    def drop(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.references[page] -= 1
            if not self.references[page]:
                heapq.heappush(self._free, page)
                self._budget.used -= self.page_bytes
                self.pool.release(page)
