"""The prefix cache on disk: saves snapshots page by page, and loads them again.

`IDENTITY-HASH.prefix` is a prefix's `SavedPrefix`, which holds hashes and no tokens. Each of its
pages is a file `HASH-GROUP.page`, named after the hash at the page's end and the state group, so
prefixes share pages on disk as they do in memory. Saving and loading only hand batches of pages to
other threads, so that the engine can run steps meanwhile.
"""

import hmac
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from typing import TypeVar

import numpy as np

from magnitude.graph.state import PAGE_ENTRIES, Paged, Recurrent
from magnitude.interfaces.executor import PageTable
from magnitude.kvcache import disk_folder
from magnitude.kvcache.block_hashes import BlockHashes, Hasher, SavedPrefix, page_start, salt
from magnitude.kvcache.disk_files import READERS, FileStore
from magnitude.kvcache.disk_threads import Turns, result_of
from magnitude.kvcache.pages import PageAllocator
from magnitude.kvcache.radix_tree import Keys, RadixTree
from magnitude.kvcache.state import PageStore, Snapshot, pages_held
from magnitude.utils import storage

T = TypeVar("T")
BATCH_BYTES = 8 << 20
_QUEUED_UPLOADS = 4
"""Each first waits for a step of the device, and should do so while the others are copied."""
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
        key = hmac.digest(salt(), storage.digest(identity, store.groups).encode(), "sha256")
        self.hashes = Hasher(key).hashes
        self._identity = storage.digest(key)
        self._copying = threading.Lock()
        self._tree: RadixTree[SavedPrefix] = RadixTree()
        self._listed: dict[str, SavedPrefix] = {}
        """The saved prefixes, the oldest first."""
        self._listed_tokens = 0
        for name in reversed(self.files.names(f"{self._identity}-*.prefix")[:MAX_LISTED]):
            if data := self.files.read(name):
                self._list(SavedPrefix.decode(data))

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

    def save(self, tokens: Keys, snapshot: Snapshot, marks: Iterable[int]) -> Turns[None]:
        """Writes a snapshot, which must stay alive meanwhile. A later prompt can resume at its end,
        at the end of a page, or at one of the lengths in `marks`."""
        if self._store.bytes_held([snapshot]) > self.files.cap:
            return  # It would evict everything else, and then its own start.
        hashes = self.hashes(tokens)
        record = hashes.record(marks)
        names = self._page_names(record, record.length)
        in_order = [self._name(record), *_by_position(names)]
        # Making room for the new pages must not evict the old ones.
        missing = yield from result_of(self.files.touch(in_order))
        for allocator, table, group in zip(
            self._store.allocators, snapshot.tables, names, strict=True
        ):
            pages = zip(table.pages, group.values(), strict=True)
            unsaved = [(page, name) for page, name in pages if name in missing]
            yield from self._write(allocator, unsaved, missing)
        if self.files.refusing:
            return
        self.files.write(in_order[0], record.encode(), time.time_ns())
        shortest = self._store.shortest_cut(len(tokens))
        for _, other in list(self._tree.nearest(record.path)):
            covered = other.length < len(tokens) and shortest <= self._store.shortest_cut(
                other.length
            )
            if covered and other.at(other.length) == hashes.at(other.length):
                self._forget(other)
        self._list(record)

    def load(
        self,
        record: SavedPrefix,
        length: int,
        donor: Snapshot | None,
        donated: int,
        make_room: Callable[[int], bool],
    ) -> Turns[Snapshot | None]:
        """The state after `length` of a saved prefix's tokens; after fewer, or None, if pages are
        lost. Pages within the first `donated` tokens of `donor` are shared instead of read.

        `make_room` is asked for the bytes of each batch of pages, until it says to go on.
        """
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
                needed = [group[n] for n in pages_held(allocator.retention, length)[len(pages) :]]
                present.append(len(pages) + (yield from result_of(self.files.present(needed))))
            readable = self._usable(length, present)
            for allocator, group, pages in groups:
                needed = [group[n] for n in pages_held(allocator.retention, readable)[len(pages) :]]
                yield from self._read(allocator, needed, pages, make_room)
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

    def _write(
        self, allocator: PageAllocator, named: Sequence[tuple[int, str]], used_ns: Mapping[str, int]
    ) -> Turns[None]:
        """Writes each page to its file. One batch waits behind another, so the disk never idles."""
        writes: deque[Future[None]] = deque()
        try:
            for batch in _batches(named, allocator):
                if self.files.refusing:
                    break
                pages, names = zip(*batch, strict=True)
                rows = np.empty((len(batch), allocator.page_bytes), np.uint8)
                fill = partial(self._finish, allocator.pool.start_read(pages, rows))
                writes.append(self.files.write_rows({n: used_ns[n] for n in names}, rows, fill))
                yield
                if len(writes) > 1:
                    yield from result_of(writes[0])
                    writes.popleft()
            if writes:
                yield from result_of(writes[-1])
        finally:
            wait(writes)  # The pages may be released next.

    def _read(
        self,
        allocator: PageAllocator,
        names: Sequence[str],
        pages: list[int],
        make_room: Callable[[int], bool],
    ) -> Turns[None]:
        """Appends to `pages` a page for each file, up to the first that is lost."""
        batches, size = _batches(names, allocator), allocator.page_bytes
        reads = (self.files.read_rows(batch, size) for batch in batches)
        ahead = deque(islice(reads, READERS))
        uploads: deque[Future[None]] = deque()
        try:
            for batch in batches:
                rows = yield from result_of(ahead.popleft())
                if len(uploads) == _QUEUED_UPLOADS:
                    yield from result_of(uploads[0])
                    uploads.popleft()
                while not make_room(rows.nbytes):
                    yield
                first = len(pages)
                for _ in rows:
                    pages.append(allocator.take())
                finish = allocator.pool.start_write(pages[first:], rows)
                uploads.append(self.files.uploader.submit(partial(self._finish, finish)))
                if len(rows) < len(batch):
                    break
                ahead.extend(islice(reads, 1))
                yield
            for upload in uploads:
                yield from result_of(upload)
        finally:
            wait(uploads)  # The pages may be released next.

    def _finish(self, copy: Callable[[], None]) -> None:
        with self._copying:
            copy()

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
        names, digests = [], record.page_digests()
        for index, (retention, _) in enumerate(self._store.groups):
            size = record.length if isinstance(retention, Recurrent) else retention.page_tokens
            held, ending = pages_held(retention, length), f"-{index}.page"
            step, within_page = divmod(size, PAGE_ENTRIES)
            ends = [] if within_page else digests[step - 1 :: step]
            ends.append(record.at(record.length).hex())
            names.append({n: ends[n] + ending for n in held})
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


def _batches(items: Sequence[T], allocator: PageAllocator) -> list[Sequence[T]]:
    size = max(1, BATCH_BYTES // allocator.page_bytes)
    return [items[start : start + size] for start in range(0, len(items), size)]


def _by_position(names: list[dict[int, str]]) -> list[str]:
    """Early pages first, since more prefixes share them."""
    return [name for _, name in sorted(chain(*map(dict.items, names)), key=itemgetter(0))]
