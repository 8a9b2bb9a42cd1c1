"""The prefix cache: matches a prompt with snapshots of computed prefixes, and evicts them."""

import time
from collections.abc import Callable, Sequence

from attrs import define, frozen

from magnitude.graph.state import PAGE_ENTRIES
from magnitude.kvcache.disk_cache import DiskCache
from magnitude.kvcache.disk_threads import Turns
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
WATERMARK = 1 / 32
"""The share of the budget that eviction keeps free, so that streams have pages to go on with while
the next prefix to be evicted is saved."""
_RELEASED_PER_TURN = 16 << 20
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


@frozen
class _Saving:
    entry: CachedPrefix
    snapshot: Snapshot
    """It holds the pages, since the entry may be replaced meanwhile."""
    turns: Turns[None]


class PrefixCache:
    """Snapshots of computed prefixes. Their pages count against the store's budget, and whoever
    needs room calls `make_room` or `evict`."""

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
        self.saving: _Saving | None = None
        self._to_release = 0
        """The bytes of prefixes that were long idle, which go back to the system gradually."""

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
        if (excess := len(self.entries) - MAX_ENTRIES) > 0:  # The others are about to be saved.
            for oldest in [each for each in self.entries if not self._unsaved(each)][:excess]:
                self.forget(oldest)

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

    def forget(self, entry: CachedPrefix, spare: bool = False) -> None:
        del self.entries[entry]
        self._tree.remove(entry.keys)
        entry.snapshot.release(spare)

    def make_room(self, size: int) -> bool:
        """Evicts until so many bytes are free. If False, ask again later: a prefix that is being
        saved will free more, and the streams need what is left until then."""
        watermark = int(WATERMARK * self.store.budget.limit) if self.disk else 0
        while self.store.free_bytes < size + watermark and self._evict(self._next_victim()):
            pass
        return not self.saving or self.store.free_bytes >= size + watermark // 2

    def evict(self) -> bool:
        """Gives up a little, unless nothing is left or `saving` must end first."""
        return self._evict(self._next_victim() or next(iter(self._by_worth()), None))

    def wait(self) -> None:
        """Sleeps briefly, when there is nothing to do until the disk has done more."""
        if self.disk:
            self.disk.files.wait()

    def tidy(self) -> None:
        """Do a small part of saving what has rested, and of freeing what has long been idle."""
        now, budget = self._clock(), self.store.budget
        if self.next_upkeep is None or now < self.next_upkeep:
            return
        if self.saving:
            self._continue_saving()
            return
        if self._to_release > 0:
            before = budget.spare_bytes
            budget.release_spares(before - min(self._to_release, _RELEASED_PER_TURN))
            self._to_release -= before - budget.spare_bytes or self._to_release
            return
        self.next_upkeep = None
        for entry in list(self.entries):
            if self._unsaved(entry) and entry.unsaved_since is not None:
                self._wake_at(due := entry.unsaved_since + SAVE_AFTER_SECONDS)
                if due <= now:
                    self._start_saving(entry)
                    return
            self._wake_at(expiry := entry.used + self._idle_seconds)
            if expiry <= now:
                before = budget.used
                self.forget(entry, spare=True)
                self._to_release += before - budget.used

    def clear(self) -> None:
        self._stop_saving()
        for entry in list(self.entries):
            self.forget(entry)

    def close(self) -> None:
        """Save all that is worth it. If the disk cannot hold it all, the most recent stays."""
        self._finish_saving()
        for entry in list(self.entries):
            if self._unsaved(entry):
                self._start_saving(entry)
                self._finish_saving()
            self.forget(entry)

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

    def _unsaved(self, entry: CachedPrefix) -> bool:
        return bool(self.disk) and entry.unsaved_since is not None and not entry.spare

    def _by_worth(self) -> list[CachedPrefix]:
        return sorted(self.entries, key=lambda entry: not entry.spare)

    def _next_victim(self) -> CachedPrefix | None:
        return next(filter(self._frees_memory, self._by_worth()), None)

    def _evict(self, victim: CachedPrefix | None) -> bool:
        if victim and not self.saving and self._unsaved(victim):
            self._start_saving(victim)
        if self.saving and (not victim or victim is self.saving.entry or self._unsaved(victim)):
            self._continue_saving()
            return not self.saving
        if not victim:
            return False
        kept = (len(victim.keys) - 1) // _CUT_TOKENS * _CUT_TOKENS
        if kept and self.store.cuts_anywhere:
            self._cut(victim, kept)
        else:
            self.forget(victim, spare=True)
        return True

    def _frees_memory(self, entry: CachedPrefix) -> bool:
        holders = 2 if self.saving and self.saving.entry is entry else 1
        groups = zip(self.store.allocators, entry.snapshot.tables, strict=True)
        return any(
            allocator.references[page] == holders
            for allocator, table in groups
            for page in (*table.pages[:1], *table.pages[-1:])
        )

    def _cut(self, entry: CachedPrefix, length: int) -> None:
        """A short request must not cost a long conversation more than its end."""
        shorter = entry.keys[:length]
        others = (other for shared, other in self._tree.nearest(shorter) if shared == length)
        if any(other is not entry for other in others):
            self.forget(entry, spare=True)
            return
        state = self.store.restore(entry.snapshot, length)
        self._tree.remove(entry.keys)
        entry.snapshot.release(spare=True)
        entry.keys, entry.snapshot = shorter, state.snapshot()
        self._tree.put(shorter, entry)
        state.release()

    def _start_saving(self, entry: CachedPrefix) -> None:
        assert self.disk
        held = Snapshot(self.store, entry.snapshot.length, entry.snapshot.tables)
        self.saving = _Saving(entry, held, self.disk.save(entry.keys, held, entry.marks))
        entry.unsaved_since = None
        self._wake_at(self._clock())

    def _continue_saving(self) -> None:
        assert self.saving
        try:
            next(self.saving.turns)
        except StopIteration:
            self._stop_saving()

    def _finish_saving(self) -> None:
        while self.saving:
            self._continue_saving()
            if self.saving:
                self.wait()

    def _stop_saving(self) -> None:
        saving, self.saving = self.saving, None
        if saving:
            saving.turns.close()
            saving.snapshot.release()


def _band(distance: int) -> int:
    band, reach = 0, 2 * MIN_TOKENS
    while distance >= reach:
        band, reach = band + 1, reach * SPARE_SPACING
    return band
