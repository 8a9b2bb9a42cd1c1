"""Prefixes on disk.

`IDENTITY-HASH.tokens` lists a prefix's tokens, as little-endian int32. Each of its pages is a file
`HASH.page`, named after the model's identity, the state group and all tokens up to the page's end,
so prefixes share pages on disk as they do in memory. Saving and loading are generators that yield
the bytes moved after each page, so that the engine can run steps in between.
"""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from itertools import takewhile

import numpy as np

from magnitude import storage
from magnitude.engine.prefixes.files import Files
from magnitude.engine.prefixes.tree import PrefixTree, Tokens
from magnitude.engine.state import PageStore, Snapshot, pages_held
from magnitude.graph.state import Paged, Recurrent
from magnitude.plan import PageTable

FOLDER = "prefixes-v1"
MAX_LISTED = 4096
"""Prefixes of one model that are known at a time. Files of older ones only wait to be evicted."""
MAX_LISTED_TOKENS = 1 << 25
"""Their tokens stay in memory, outside the budget, even once their pages are evicted."""


class DiskCache:
    def __init__(self, store: PageStore, identity: str, cap: int) -> None:
        self.files = Files(storage.home() / FOLDER, cap)
        self._store = store
        self._identity = storage.digest(identity, store.groups)
        self._tree: PrefixTree[Tokens] = PrefixTree()
        self._listed: dict[str, Tokens] = {}
        """Oldest first."""
        self._listed_tokens = 0
        for name in reversed(self.files.names(f"{self._identity}-*.tokens")[:MAX_LISTED]):
            if data := self.files.read(name):
                self._list(np.frombuffer(data, "<i4"))

    def find(self, prompt: Tokens) -> tuple[int, Tokens] | None:
        """How much of the prompt can be loaded, and from which saved prefix."""
        for shared, tokens in self._tree.nearest(prompt):
            if shared >= self._store.shortest_cut(len(tokens)):
                return shared, tokens
        return None

    def save(self, tokens: Tokens, snapshot: Snapshot) -> Iterator[int]:
        """The snapshot must stay alive meanwhile."""
        if self._store.bytes_held([snapshot]) > self.files.cap:
            return  # It would evict everything else, and then its own start.
        names = self._page_names(tokens)
        in_order = [self._name(tokens), *_by_position(names)]
        self.files.touch(in_order)  # Or making room for new pages could evict the old ones.
        for allocator, table, group in zip(
            self._store.allocators, snapshot.tables, names, strict=True
        ):
            for page, name in zip(table.pages, group.values(), strict=True):
                if self.files.refusing:
                    return
                if not self.files.has(name):
                    self.files.write(name, allocator.pool.read(page))
                    yield allocator.page_bytes
        self.files.write(in_order[0], tokens.astype("<i4").tobytes())
        self.files.touch(in_order)
        shortest = self._store.shortest_cut(len(tokens))
        for shared, other in list(self._tree.nearest(tokens)):
            covered = shortest <= self._store.shortest_cut(len(other))
            if covered and shared == len(other) < len(tokens):
                self._forget(other)
        self._list(tokens)

    def load(
        self, tokens: Tokens, length: int, donor: Snapshot | None, donated: int
    ) -> Generator[int, None, Snapshot | None]:
        """The state after `length` of a saved prefix's tokens; after fewer, or None, if pages are
        lost. Pages within the first `donated` tokens of `donor` are shared instead of read.

        Yields before it takes each page, whose size the caller must then have free.
        """
        self.files.flush()
        store, names = self._store, self._page_names(tokens)
        taken: list[list[int]] = [[] for _ in names]
        groups = list(zip(store.allocators, names, taken, strict=True))
        for index, (allocator, _, pages) in enumerate(groups):
            if donor and isinstance(allocator.retention, Paged):
                whole = min(donated, length) // allocator.retention.page_tokens
                pages += donor.tables[index].pages[:whole]
                allocator.share(pages)
        try:
            # Look first: reading evicts from memory, and without its end a snapshot is useless.
            present = []
            for allocator, group, pages in groups:
                needed = (group[n] for n in pages_held(allocator.retention, length)[len(pages) :])
                present.append(len(pages) + len(list(takewhile(self.files.has, needed))))
            readable = self._usable(length, present)
            for allocator, group, pages in groups:
                for number in pages_held(allocator.retention, readable)[len(pages) :]:
                    yield allocator.page_bytes
                    data = self.files.read(group[number])
                    if data is None or len(data) != allocator.page_bytes:
                        break
                    pages.append(allocator.take())
                    allocator.pool.write(pages[-1], data)
            usable = self._usable(readable, [len(pages) for pages in taken])
            if usable < length:
                self._forget(tokens)
            if not usable:
                return None
            self.files.touch([self._name(tokens), *_by_position(names)])
            held = [pages_held(retention, usable) for retention, _ in store.groups]
            tables = (
                PageTable(tuple(pages[: len(numbers)]), numbers.start)
                for pages, numbers in zip(taken, held, strict=True)
            )
            return Snapshot(store, usable, tuple(tables))
        finally:
            for allocator, _, pages in groups:
                allocator.drop(pages)

    def _usable(self, length: int, counts: Sequence[int]) -> int:
        """How many tokens' state is whole, given how many of each group's first pages are."""
        usable = length
        for (retention, _), count in zip(self._store.groups, counts, strict=True):
            if count < len(pages_held(retention, length)):
                if isinstance(retention, Recurrent):
                    return 0
                first = pages_held(retention, length).start
                usable = min(usable, 0 if first else count * retention.page_tokens)
        return usable if usable >= self._store.shortest_cut(length) else 0

    def _page_names(self, tokens: Tokens) -> list[dict[int, str]]:
        """For each state group, by the page's number in its sequence."""
        names: list[dict[int, str]] = []
        for index, (retention, _) in enumerate(self._store.groups):
            size = len(tokens) if isinstance(retention, Recurrent) else retention.page_tokens
            numbers = pages_held(retention, len(tokens))
            running = hashlib.sha256(f"{self._identity}-{index}-".encode())
            running.update(tokens[: numbers.start * size].tobytes())
            names.append({})
            for number in numbers:
                running.update(tokens[number * size : (number + 1) * size].tobytes())
                names[-1][number] = f"{running.hexdigest()[:32]}.page"
        return names

    def _name(self, tokens: Tokens) -> str:
        return f"{self._identity}-{hashlib.sha256(tokens.tobytes()).hexdigest()[:32]}.tokens"

    def _list(self, tokens: Tokens) -> None:
        name = self._name(tokens)
        if self._listed.pop(name, None) is None:
            self._listed_tokens += len(tokens)
        self._listed[name] = tokens
        self._tree.put(tokens, tokens)
        while len(self._listed) > MAX_LISTED or self._listed_tokens > MAX_LISTED_TOKENS:
            self._forget(next(iter(self._listed.values())))

    def _forget(self, tokens: Tokens) -> None:
        name = self._name(tokens)
        if self._listed.pop(name, None) is not None:
            self._listed_tokens -= len(tokens)
            self._tree.remove(tokens)
            self.files.delete(name)


def _by_position(names: list[dict[int, str]]) -> list[str]:
    """Early pages first, since more prefixes share them."""
    return [name for _, name in sorted(item for group in names for item in group.items())]
