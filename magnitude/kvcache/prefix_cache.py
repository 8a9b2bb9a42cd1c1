"""The prefix cache: matches a prompt with snapshots of computed prefixes, and evicts them."""

import time
from collections.abc import Callable, Iterator, Sequence

from attrs import define, frozen

from magnitude.graph.state import PAGE_ENTRIES
from magnitude.kvcache.disk_cache import DiskCache
from magnitude.kvcache.radix_tree import Keys, RadixTree
from magnitude.kvcache.state import PageStore, SequenceState, Snapshot

MIN_TOKENS = 64
"""Fewer tokens than this are computed again rather than given a snapshot, a wait or a visit to the
disk."""
SPARE_SPACING = 4
"""Each spare is about this many times as far from the next boundary as the one after it."""
MAX_ENTRIES = 1024
MAX_SPARES = 32
SAVE_AFTER_SECONDS = 30
"""Most snapshots of a busy agent are outdated sooner, and writing them would only wear the disk."""
RENEW_AFTER_SECONDS = 3600
"""A snapshot that stays in use in memory is saved again, so that its files do not expire."""
IDLE_SECONDS = 600
IDLE_SECONDS_WITHOUT_DISK = 3600
_SAVED_PER_TURN = 4 << 20
_CUT_TOKENS = 4 * PAGE_ENTRIES


@define(eq=False)
class CachedPrefix:
    keys: Keys
    snapshot: Snapshot
    spare: bool
    """A spare is kept only in case a prompt changes unexpectedly: it goes first, and never to
    disk."""
    branch: bool
    """Several conversations start here, so it does not become a spare when one moves on."""
    reply_start: int
    marks: Sequence[int]
    """Lengths at which a later prompt is likely to part from it. See `DiskCache.save`."""
    used: float
    unsaved_since: float | None
    renewed: float


@frozen
class PrefixMatch:
    entry: CachedPrefix | None
    length: int
    """How much of the prompt `entry` can be restored to."""
    nearest: CachedPrefix | None
    common: int
    """How much of the prompt is the start of `nearest`. Never less than `length`."""


class PrefixCache:
    """Snapshots of computed prefixes. Their pages count against the store's budget, and whoever
    needs room calls `evict`."""

    def __init__(
        self,
        store: PageStore,
        disk: DiskCache | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.store = store
        self.disk = disk
        self.entries: dict[CachedPrefix, None] = {}
        """All entries, the least recently used first."""
        self.next_upkeep: float | None = None
        """When `tidy` may have something to do, by the clock."""
        self._clock = clock
        self._tree: RadixTree[CachedPrefix] = RadixTree()
        self._idle_seconds = IDLE_SECONDS if disk else IDLE_SECONDS_WITHOUT_DISK
        self._saving: tuple[CachedPrefix, Iterator[int]] | None = None

    def match(self, prompt: Keys) -> PrefixMatch:
        nearest, common = None, 0
        for shared, entry in self._tree.nearest(prompt):
            if nearest is None:
                nearest, common = entry, shared
            if shared >= self._shortest(entry):
                self._touch(entry)
                return PrefixMatch(entry, shared, nearest, common)
        return PrefixMatch(None, 0, nearest, common)

    def keep(
        self,
        keys: Keys,
        state: SequenceState,
        *,
        spare: bool = False,
        branch: bool = False,
        reply_start: int | None = None,
        marks: Sequence[int] = (),
        saved: bool = False,
    ) -> None:
        """Remember the state after `keys`."""
        if len(keys) < MIN_TOKENS:
            return
        shortest, now = self.store.shortest_cut(len(keys)), self._clock()
        related = list(self._tree.nearest(keys))
        for shared, other in related:
            if shared == len(keys) and self._shortest(other) <= shortest:
                other.spare &= spare
                other.branch |= branch
                self._touch(other)
                return
        start = len(keys) if reply_start is None else reply_start
        unsaved = None if saved else now
        entry = CachedPrefix(keys, state.snapshot(), spare, branch, start, marks, now, unsaved, now)
        for shared, other in related:
            if shared == len(other.keys) and shortest <= self._shortest(other):
                entry.spare &= other.spare
                entry.branch |= other.branch
                if other.unsaved_since is not None and not saved:
                    entry.unsaved_since = other.unsaved_since
                self.forget(other)
        self._add(entry)
        for outdated in [each for each in self.entries if each.spare][:-MAX_SPARES]:
            self.forget(outdated)
        if len(self.entries) > MAX_ENTRIES:
            self._spill(next(iter(self.entries)))

    def thin(self, keys: Keys, boundaries: Sequence[int], resumed_at: int) -> None:
        """A conversation has reached `keys`. Of its earlier snapshots, keep those at its present
        boundaries, and before each, spares ever further apart. The one it resumed at stays a spare
        for now, since this may be a side request, which the next turn will not follow."""
        on_the_way = [e for shared, e in self._tree.nearest(keys) if shared == len(e.keys)]
        ends = (*boundaries, len(keys))
        spares: dict[tuple[int, int], CachedPrefix] = {}
        for entry in on_the_way:  # The longest first, so that eviction starts at the end.
            self._touch(entry)
            length = len(entry.keys)
            needed = any(self._shortest(entry) <= at <= length for at in ends)
            entry.spare = not (needed or entry.branch)
            if entry.spare and length != resumed_at:
                following = min(at for at in ends if at > length)
                band = following, _band(following - length)
                if nearer := spares.get(band):
                    self.forget(nearer)
                spares[band] = entry
        self._wake_at(self._clock() + SAVE_AFTER_SECONDS)

    def forget(self, entry: CachedPrefix) -> None:
        if self._saving and self._saving[0] is entry:
            self._saving = None
        del self.entries[entry]
        self._tree.remove(entry.keys)
        entry.snapshot.release()

    def evict(self) -> bool:
        """Give up a little, unless nothing is left."""
        if not self.entries:
            return False
        candidates = sorted(self.entries, key=lambda entry: not entry.spare)
        victim = next(filter(self._frees_memory, candidates), candidates[0])
        kept = (len(victim.keys) - 1) // _CUT_TOKENS * _CUT_TOKENS
        if kept and self.store.cuts_anywhere:
            self._cut(victim, kept)
        else:
            self._spill(victim)
        return True

    def tidy(self) -> None:
        """Do a small part of saving what has rested, and free what has long been idle."""
        now = self._clock()
        if self.next_upkeep is None or now < self.next_upkeep:
            return
        if self._saving:
            self._continue_saving()
            return
        self.next_upkeep = None
        for entry in list(self.entries):
            if self.disk and entry.unsaved_since is not None and not entry.spare:
                due = entry.unsaved_since + SAVE_AFTER_SECONDS
                self._wake_at(due)
                if due <= now:
                    self._saving = entry, self.disk.save(entry.keys, entry.snapshot, entry.marks)
                    return
            if entry.used + self._idle_seconds <= now:
                self.forget(entry)
            else:
                self._wake_at(entry.used + self._idle_seconds)

    def clear(self) -> None:
        for entry in list(self.entries):
            self.forget(entry)

    def close(self) -> None:
        """Save all that is worth it. If the disk cannot hold it all, the most recent stays."""
        for entry in list(self.entries):
            self._spill(entry)

    def _add(self, entry: CachedPrefix) -> None:
        self.entries[entry] = None
        self._tree.put(entry.keys, entry)
        self._wake_at(entry.used + SAVE_AFTER_SECONDS)

    def _touch(self, entry: CachedPrefix) -> None:
        entry.used = self._clock()
        self.entries[entry] = self.entries.pop(entry)
        if entry.unsaved_since is None and entry.used >= entry.renewed + RENEW_AFTER_SECONDS:
            entry.unsaved_since = entry.renewed = entry.used
            self._wake_at(entry.used + SAVE_AFTER_SECONDS)

    def _wake_at(self, moment: float) -> None:
        self.next_upkeep = moment if self.next_upkeep is None else min(self.next_upkeep, moment)

    def _shortest(self, entry: CachedPrefix) -> int:
        return self.store.shortest_cut(len(entry.keys))

    def _frees_memory(self, entry: CachedPrefix) -> bool:
        groups = zip(self.store.allocators, entry.snapshot.tables, strict=True)
        return any(
            allocator.references[page] == 1
            for allocator, table in groups
            for page in (*table.pages[:1], *table.pages[-1:])
        )

    def _cut(self, entry: CachedPrefix, length: int) -> None:
        """A short request must not cost a long conversation more than its end."""
        self._save(entry)
        shorter = entry.keys[:length]
        others = (other for shared, other in self._tree.nearest(shorter) if shared == length)
        if any(other is not entry for other in others):
            self.forget(entry)
            return
        state = self.store.restore(entry.snapshot, length)
        self._tree.remove(entry.keys)
        entry.snapshot.release()
        entry.keys, entry.snapshot = shorter, state.snapshot()
        self._tree.put(shorter, entry)
        state.release()

    def _spill(self, entry: CachedPrefix) -> None:
        self._save(entry)
        self.forget(entry)

    def _save(self, entry: CachedPrefix) -> None:
        if self._saving and self._saving[0] is entry:
            self._saving = None
        if self.disk and entry.unsaved_since is not None and not entry.spare:
            for _ in self.disk.save(entry.keys, entry.snapshot, entry.marks):
                pass
        entry.unsaved_since = None

    def _continue_saving(self) -> None:
        assert self._saving and self.disk
        (entry, pages), written = self._saving, 0
        while written < _SAVED_PER_TURN and not self.disk.files.busy:
            size = next(pages, None)
            if size is None:
                entry.unsaved_since = self._saving = None
                return
            written += size


def _band(distance: int) -> int:
    band, reach = 0, 2 * MIN_TOKENS
    while distance >= reach:
        band, reach = band + 1, reach * SPARE_SPACING
    return band
