"""The prefix cache on disk: saves snapshots page by page, and loads them again.

`IDENTITY-HASH.prefix` is a prefix's `SavedPrefix`, which holds hashes and no tokens. Each of its
pages is a file `HASH-GROUP.page`, named after the hash at the page's end and the state group, so
prefixes share pages on disk as they do in memory. Saving and loading are generators that yield the
bytes moved after each page, so that the engine can run steps in between.
"""

import hmac
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import takewhile

from magnitude.graph.state import PAGE_ENTRIES, Paged, Recurrent
from magnitude.interfaces.executor import PageTable
from magnitude.kvcache import disk_folder
from magnitude.kvcache.block_hashes import BlockHashes, SavedPrefix, page_start, salt
from magnitude.kvcache.disk_files import FileStore
from magnitude.kvcache.radix_tree import Keys, RadixTree
from magnitude.kvcache.state import PageStore, Snapshot, pages_held
from magnitude.utils import storage

MAX_LISTED = 4096
"""The most prefixes of one model that are known at a time. Files of older ones only wait to be
evicted."""
MAX_LISTED_TOKENS = 1 << 25
"""Their hashes stay in memory, outside the budget, even once their pages are evicted."""


class DiskCache:
    def __init__(self, store: PageStore, identity: str, cap: int) -> None:
        disk_folder.expire()
        self.files = FileStore(disk_folder.location(), cap)
        self._store = store
        self._key = hmac.digest(salt(), storage.digest(identity, store.groups).encode(), "sha256")
        self._identity = storage.digest(self._key)
        self._tree: RadixTree[SavedPrefix] = RadixTree()
        self._listed: dict[str, SavedPrefix] = {}
        """The saved prefixes, the oldest first."""
        self._listed_tokens = 0
        for name in reversed(self.files.names(f"{self._identity}-*.prefix")[:MAX_LISTED]):
            if data := self.files.read(name):
                self._list(SavedPrefix.decode(data))

    def hashes(self, tokens: Keys) -> BlockHashes:
        return BlockHashes(self._key, tokens)

    def find(self, prompt: BlockHashes) -> tuple[int, SavedPrefix | None]:
        """How much of the prompt can be loaded, and from which saved prefix."""
        longest, best = 0, None
        for shared, record in self._tree.nearest(prompt.path):
            if longest >= page_start(shared) + PAGE_ENTRIES:
                break
            length = record.common_length(prompt, shared)
            if length > longest and length >= self._store.shortest_cut(record.length):
                longest, best = length, record
        return longest, best

    def save(self, tokens: Keys, snapshot: Snapshot, marks: Iterable[int]) -> Iterator[int]:
        """Writes a snapshot, which must stay alive meanwhile. A later prompt can resume at its end,
        at the end of a page, or at one of the lengths in `marks`."""
        if self._store.bytes_held([snapshot]) > self.files.cap:
            return  # It would evict everything else, and then its own start.
        hashes = self.hashes(tokens)
        record = hashes.record(marks)
        names = self._page_names(record, record.length)
        in_order = [self._name(record), *_by_position(names)]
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
        self.files.write(in_order[0], record.encode())
        self.files.touch(in_order)
        shortest = self._store.shortest_cut(len(tokens))
        for _, other in list(self._tree.nearest(record.path)):
            covered = other.length < len(tokens) and shortest <= self._store.shortest_cut(
                other.length
            )
            if covered and other.at(other.length) == hashes.at(other.length):
                self._forget(other)
        self._list(record)

    def load(
        self, record: SavedPrefix, length: int, donor: Snapshot | None, donated: int
    ) -> Generator[int, None, Snapshot | None]:
        """The state after `length` of a saved prefix's tokens; after fewer, or None, if pages are
        lost. Pages within the first `donated` tokens of `donor` are shared instead of read.

        Yields before it takes each page, whose size the caller must then have free.
        """
        self.files.flush()
        store, names = self._store, self._page_names(record, length)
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
                self._forget(record)
            if not usable:
                return None
            # Only what was used is renewed, or a shared system text would keep old conversations.
            own = [self._name(record)] if usable == record.length else []
            self.files.touch([*own, *_by_position(names)])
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

    def _page_names(self, record: SavedPrefix, length: int) -> list[dict[int, str]]:
        """The pages that the first `length` tokens need: for each state group, by the page's
        number."""
        names = []
        for index, (retention, _) in enumerate(self._store.groups):
            size = record.length if isinstance(retention, Recurrent) else retention.page_tokens
            ends = {n: min((n + 1) * size, record.length) for n in pages_held(retention, length)}
            names.append({n: f"{record.at(end).hex()}-{index}.page" for n, end in ends.items()})
        return names

    def _name(self, record: SavedPrefix) -> str:
        return f"{self._identity}-{record.at(record.length).hex()}.prefix"

    def _list(self, record: SavedPrefix) -> None:
        name = self._name(record)
        if self._listed.pop(name, None) is None:
            self._listed_tokens += record.length
        self._listed[name] = record
        self._tree.put(record.path, record)
        while len(self._listed) > MAX_LISTED or self._listed_tokens > MAX_LISTED_TOKENS:
            self._forget(next(iter(self._listed.values())))

    def _forget(self, record: SavedPrefix) -> None:
        name = self._name(record)
        if self._listed.pop(name, None) is not None:
            self._listed_tokens -= record.length
            self._tree.remove(record.path)
            self.files.delete(name)


def _by_position(names: list[dict[int, str]]) -> list[str]:
    """Early pages first, since more prefixes share them."""
    return [name for _, name in sorted(item for group in names for item in group.items())]
