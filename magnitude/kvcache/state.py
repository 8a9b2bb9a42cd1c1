"""The pages that each sequence holds, and the four operations that everything else is built on:
fork, snapshot, restore, and keeping only part of a step.

Page tables are immutable and are replaced only when their pages change, so sharing is copying a
reference and most decode steps hand the executor the very table it saw last. A page with more than
one holder is never written: the writer copies it first.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from magnitude.graph.ops import MAX_NGRAM
from magnitude.graph.state import Paged, Recurrent, Retention, Window
from magnitude.interfaces.executor import PagePool, PageTable, Span
from magnitude.kvcache.pages import PageAllocator, PageBudget


def sequence_bytes(
    groups: Sequence[tuple[Retention, int]],
    tokens: int,
    max_rows: int,
    *,
    shared: int = 0,
    speculative: int = 0,
) -> int:
    """The most that a sequence holds at once on its way to `tokens` tokens.

    `groups` pairs each retention with its page bytes. If the sequence starts from a snapshot of
    `shared` tokens, the pages that stay the snapshot's are not counted.
    """
    total = 0
    for retention, page_bytes in groups:
        if isinstance(retention, Recurrent):
            pages = 1 + speculative if tokens else 0
        else:
            size = retention.page_tokens
            pages = _pages_for(tokens, size) - shared // size
            if isinstance(retention, Window):
                # At worst, the oldest position that a step reads is the last of its page.
                visible = retention.tokens - 1 + max_rows
                pages = min(pages, 1 + _pages_for(visible - 1, size))
        total += pages * page_bytes
    return total


def pages_held(retention: Retention, length: int) -> range:
    """Which of a sequence's pages, counted from its start, a step after `length` tokens needs."""
    if isinstance(retention, Recurrent):
        return range(min(length, 1))
    oldest = max(0, length - retention.tokens + 1) if isinstance(retention, Window) else 0
    return range(oldest // retention.page_tokens, _pages_for(length, retention.page_tokens))


def _pages_for(tokens: int, page_tokens: int) -> int:
    return -(-tokens // page_tokens)


class PageStore:
    """All state of one executor, under one budget. Used by one thread at a time, like the
    executor."""

    def __init__(self, pools: Sequence[PagePool], budget_bytes: int) -> None:
        self.budget = PageBudget(budget_bytes)
        self.allocators = [PageAllocator(pool, self.budget) for pool in pools]
        self.groups = [(pool.retention, pool.page_bytes) for pool in pools]
        self._bounded = [pool for pool in pools if pool.room() is not None]
        self.cuts_anywhere = all(isinstance(pool.retention, Paged) for pool in pools)

    @property
    def used_bytes(self) -> int:
        return self.budget.used

    @property
    def free_bytes(self) -> int:
        rooms = ((pool.room() or 0) + self.budget.spare_bytes for pool in self._bounded)
        return min([self.budget.limit - self.budget.used, *rooms])

    def shortest_cut(self, length: int) -> int:
        """The fewest tokens that the state after `length` can be cut back to."""
        shortest = 0
        for retention, _ in self.groups:
            if isinstance(retention, Recurrent):
                return length
            if isinstance(retention, Window) and (first := pages_held(retention, length).start):
                shortest = max(shortest, first * retention.page_tokens + retention.tokens - 1)
        return shortest

    def bytes_held(self, holders: Sequence["_Holder"]) -> int:
        """Counts a page once, however many of them share it."""
        return sum(
            page_bytes * len({page for holder in holders for page in holder.tables[index].pages})
            for index, (_, page_bytes) in enumerate(self.groups)
        )

    def sequence(self) -> "SequenceState":
        return SequenceState(self, 0, (PageTable(()),) * len(self.allocators))

    def restore(self, snapshot: "Snapshot", length: int | None = None) -> "SequenceState":
        """A new sequence that continues from the snapshot, or from its first `length` tokens.
        The snapshot stays valid."""
        if snapshot.store is not self:
            raise ValueError("the snapshot belongs to another model")
        snapshot.require_live()
        if length is None or length == snapshot.length:
            return SequenceState(self, snapshot.length, snapshot.tables, snapshot.recent)
        if not self.shortest_cut(snapshot.length) <= length < snapshot.length:
            raise ValueError(f"the state after {snapshot.length} tokens has none for {length}")
        tables = []
        for (retention, _), table in zip(self.groups, snapshot.tables, strict=True):
            held = pages_held(retention, length)
            pages = table.pages[held.start - table.first : held.stop - table.first]
            tables.append(PageTable(pages, held.start))
        return SequenceState(self, length, tuple(tables))


class _Holder:
    """Holds one reference to each page of its tables until it is released."""

    def __init__(
        self,
        store: PageStore,
        length: int,
        tables: tuple[PageTable, ...],
        recent: Sequence[int] = (),
    ) -> None:
        self.store = store
        self.length = length
        self.tables = tables
        self.recent = recent
        """Its last few tokens, for `Span.preceding`. A state that was cut or read from the disk has
        none, and one that was extended under overlap has no ids, so the scheduler sets them."""
        self.released = False
        for allocator, table in zip(store.allocators, tables, strict=True):
            allocator.share(table.pages)

    def release(self, spare: bool = False) -> None:
        """With `spare`, pages that become free keep their memory for now."""
        if not self.released:
            self.released = True
            for allocator, table in zip(self.store.allocators, self.tables, strict=True):
                allocator.drop(table.pages, spare)

    def require_live(self) -> None:
        if self.released:
            raise ValueError("this state was released")


class Snapshot(_Holder):
    """The state after `length` tokens. Taking one copies nothing."""


class SequenceState(_Holder):
    """A growing sequence.

    Run the span that `extend` returns before doing anything else but `release`. The step then
    stays open for `keep`; any other operation closes it with all of its tokens kept.
    """

    _step_tokens = 0
    _step_speculative = 0

    def extend(self, tokens: Sequence[int], outputs: int = 1, speculative: int = 0) -> Span:
        """Take the pages for the next step. On failure the sequence is as it was, and no page has
        been taken."""
        if not (0 <= speculative < len(tokens) and 0 <= outputs <= len(tokens)):
            raise ValueError(
                f"{len(tokens)} tokens cannot have {outputs} outputs and {speculative} speculative"
            )
        self.settle()
        start = self.length
        end = start + len(tokens)
        needs = self._needs(len(tokens), speculative)
        if any(map(any, needs)):
            self._grow(needs)
        self.length = end
        self._step_tokens = len(tokens)
        self._step_speculative = speculative
        preceding = self.recent[-MAX_NGRAM:]
        self.recent = (*preceding, *tokens[-MAX_NGRAM - speculative :])
        return Span(tokens, start, outputs, self.tables, speculative, preceding=preceding)

    def bytes_needed(self, count: int, speculative: int) -> int:
        """What `extend` would take."""
        self.settle()
        return self._bytes(self._needs(count, speculative))

    def look_ahead(self, count: int) -> None:
        """Take the pages for `count` entries past the end, and leave the last step open. They are
        given back when it closes."""
        recurrent = (isinstance(each.retention, Recurrent) for each in self.store.allocators)
        needs = zip(recurrent, self._needs(count, 0), strict=True)
        self._grow([(0, 0) if skipped else need for skipped, need in needs])

    @contextmanager
    def sketch(self, count: int, written: Collection[Retention]) -> Iterator[Sequence[PageTable]]:
        """Tables for `count` more tokens, which may be written to the groups in `written` and are
        then forgotten. Entries past a sequence's end are hidden, so only recurrent state is copied.
        """
        self.settle()
        self.look_ahead(count)
        with ExitStack() as undo:
            undo.callback(self._trim, 0)
            tables = list(self.tables)
            for index, allocator in enumerate(self.store.allocators):
                if isinstance(allocator.retention, Recurrent) and allocator.retention in written:
                    undo.callback(allocator.drop, [copy := allocator.take()], spare=True)
                    allocator.pool.copy(tables[index].pages[0], copy)
                    tables[index] = PageTable((copy,))
            yield tables

    def keep(self, count: int) -> None:
        """Close the last step with only its first `count` tokens. The rest must be speculative."""
        self.require_live()
        certain = self._step_tokens - self._step_speculative
        if not certain <= count <= self._step_tokens:
            raise ValueError(
                f"can keep {certain} to {self._step_tokens} tokens of the last step, not {count}"
            )
        if dropped := self._step_tokens - count:
            self.length -= dropped
            self.recent = self.recent[:-dropped]
        self._step_tokens = self._step_speculative = 0
        self._trim(count - certain)

    def settle(self) -> None:
        """Close the last step with all of its tokens, freeing the pages that only it needed."""
        self.require_live()
        if self._step_tokens:
            self.keep(self._step_tokens)

    def fork(self) -> "SequenceState":
        self.settle()
        return SequenceState(self.store, self.length, self.tables, self.recent)

    def snapshot(self) -> Snapshot:
        self.settle()
        return Snapshot(self.store, self.length, self.tables, self.recent)

    def _needs(self, count: int, speculative: int) -> list[tuple[int, int]]:
        return [
            _needs(allocator, table, self.length, self.length + count, speculative)
            for allocator, table in zip(self.store.allocators, self.tables, strict=True)
        ]

    def _bytes(self, needs: list[tuple[int, int]]) -> int:
        sizes = (page_bytes for _, page_bytes in self.store.groups)
        return sum(sum(need) * size for need, size in zip(needs, sizes, strict=True))

    def _trim(self, accepted: int) -> None:
        self.tables = tuple(
            [
                _trim(allocator, table, self.length, accepted)
                for allocator, table in zip(self.store.allocators, self.tables, strict=True)
            ]
        )

    def _grow(self, needs: list[tuple[int, int]]) -> None:
        allocators = self.store.allocators
        self.store.budget.require(self._bytes(needs))
        taken: list[list[int]] = [[] for _ in allocators]
        groups = list(zip(allocators, self.tables, needs, taken, strict=True))
        try:
            for allocator, table, (copied, added), pages in groups:
                for _ in range(copied + added):
                    pages.append(allocator.take())
                if copied:
                    allocator.pool.copy(table.pages[-1], pages[0])
        except BaseException:
            for allocator, _, _, pages in groups:
                allocator.drop(pages)
            raise
        tables = []
        for allocator, table, (copied, _), pages in groups:
            kept = len(table.pages) - copied
            allocator.drop(table.pages[kept:])
            tables.append(PageTable((*table.pages[:kept], *pages), table.first) if pages else table)
        self.tables = tuple(tables)


def _needs(
    allocator: PageAllocator, table: PageTable, start: int, end: int, speculative: int
) -> tuple[int, int]:
    """Whether a step must copy the table's last page (0 or 1), and how many pages it adds."""
    retention = allocator.retention
    if isinstance(retention, Recurrent):
        writes_last = start > 0
        added = 1 + speculative - len(table.pages)
    else:
        size = retention.page_tokens
        writes_last = start % size > 0
        added = _pages_for(end, size) - table.first - len(table.pages)
    return int(writes_last and allocator.references[table.pages[-1]] > 1), added


def _trim(allocator: PageAllocator, table: PageTable, length: int, accepted: int) -> PageTable:
    """Drop the pages that no step after `length` tokens reads or writes."""
    retention, pages, first = allocator.retention, table.pages, table.first
    if isinstance(retention, Recurrent):
        low, high = accepted, accepted + 1
    else:
        held = pages_held(retention, length)
        first, low, high = held.start, held.start - first, held.stop - first
    if high - low == len(pages):
        return table
    allocator.drop((*pages[:low], *pages[high:]), spare=isinstance(retention, Recurrent))
    return PageTable(pages[low:high], first)
