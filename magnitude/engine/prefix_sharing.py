"""Prefix sharing: where each sequence starts from, and where it leaves snapshots for others."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from itertools import pairwise

from attrs import define, field

from magnitude.engine.sequence import TokenSequence
from magnitude.errors import InsufficientMemoryError
from magnitude.kvcache.block_hashes import BlockHashes
from magnitude.kvcache.disk_threads import Turns
from magnitude.kvcache.prefix_cache import MIN_TOKENS, SPARE_SPACING, PrefixCache, PrefixMatch
from magnitude.kvcache.radix_tree import Keys, common_length
from magnitude.kvcache.state import SequenceState, Snapshot
from magnitude.utils.log import log


class _Stop(Enum):
    SPARE = auto()
    BOUNDARY = auto()
    BRANCH = auto()


@define
class _Tracking:
    prompt: Keys
    """The keys of the tokens that could come from the cache."""
    reply_start: int
    marks: Sequence[int]
    """Where its messages end, and where the same request would resume."""
    stops: dict[int, _Stop] = field(factory=dict)
    """The lengths still ahead at which a step must end, for a snapshot."""
    leader: tuple[TokenSequence, int] | None = None
    """A running sequence that is computing this one's start, and how much of it."""
    tried_disk: bool = False
    hashes: BlockHashes | None = None
    """The hashes of `prompt`, kept since a waiting sequence looks at the disk before every step."""


class PrefixSharing:
    """The scheduler's way to the prefix cache. Call it only between steps."""

    def __init__(self, cache: PrefixCache, max_rows: int) -> None:
        self.cache = cache
        self._store = cache.store
        self._tracked: dict[TokenSequence, _Tracking] = {}
        self._loading: tuple[TokenSequence, Turns[Snapshot | None]] | None = None
        self._least_spared = max(MIN_TOKENS, max_rows // 4)
        """A spare costs a step of its own, which takes about as long as this many more rows."""

    def arrive(self, sequence: TokenSequence) -> None:
        if sequence.boundaries is not None:
            prompt = sequence.keys(sequence.wanted)
            reply_start = max(sequence.boundaries, default=sequence.wanted)
            self._tracked[sequence] = _Tracking(
                prompt, reply_start, (*sequence.boundaries, sequence.wanted)
            )
            self.cache.match(prompt)  # Now its prefix is the last to be evicted while it waits.

    def find(self, sequence: TokenSequence, running: Iterable[TokenSequence]) -> PrefixMatch | None:
        """The best start for a waiting sequence, or None while a better one is on its way."""
        tracking = self._tracked.get(sequence)
        if tracking is None:
            return PrefixMatch(None, 0, None, 0)
        if self._loading and self._loading[0] is sequence:
            return None
        if tracking.leader:
            leader, length = tracking.leader
            if leader.state and leader.state.length < length:
                return None
            tracking.leader = None
        match = self.cache.match(tracking.prompt)
        for common, other, state in self._alike(tracking.prompt, running):
            if common < match.length + MIN_TOKENS:
                break
            if common > state.length:
                tracking.leader = other, self._stop_near(self._tracked[other], common, state.length)
                return None
            if common >= self._store.shortest_cut(state.length):
                self._keep(other, _Stop.BRANCH)
                return self.cache.match(tracking.prompt)
        return match

    def fetch(self, sequence: TokenSequence, match: PrefixMatch) -> bool:
        """Whether the sequence should wait, because the disk has a longer start than `match`."""
        tracking, disk = self._tracked.get(sequence), self.cache.disk
        if not (tracking and disk) or tracking.tried_disk:
            return False
        tracking.hashes = tracking.hashes or disk.hashes(tracking.prompt)
        length, saved = disk.find(tracking.hashes)
        if not saved or length < match.length + MIN_TOKENS:
            return False
        if not self._loading:
            tracking.tried_disk = True
            donor = match.nearest.snapshot if match.nearest else None
            turns = disk.load(saved, length, donor, match.common, self.cache.make_room)
            self._loading = sequence, turns
            self.load_more()  # At once, while the donor is sure to be alive.
        return True

    def load_more(self) -> None:
        if not self._loading:
            return
        sequence, turns = self._loading
        try:
            next(turns)
        except InsufficientMemoryError:
            self._loading = None
        except StopIteration as done:
            self._loading = None
            if snapshot := done.value:
                state = self._store.restore(snapshot)
                self.cache.keep(self._tracked[sequence].prompt[: state.length], state, saved=True)
                state.release()
                snapshot.release()
            else:  # That prefix is lost and forgotten, but a shorter one may be whole.
                self._tracked[sequence].tried_disk = False
        except Exception as error:
            log.warning("a saved prefix is computed again, since loading it failed: %r", error)
            self._loading = None

    def free_some(self) -> bool:
        """Give up pages that no running sequence needs, unless there are none yet."""
        if self.cache.evict():
            return True
        if self.cache.saving:
            return False
        loading, self._loading = self._loading, None
        if loading:
            loading[1].close()
        return loading is not None

    def begin(self, sequence: TokenSequence, match: PrefixMatch) -> SequenceState:
        """The state that a sequence starts from."""
        store, tracking = self._store, self._tracked.get(sequence)
        if match.entry:
            state = store.restore(match.entry.snapshot, match.length)
        elif sequence.origin and not sequence.origin.released:
            state = store.restore(sequence.origin)
        else:
            state = store.sequence()
        if tracking:
            self._plan_stops(sequence, tracking, match)
        if sequence.cached is None:
            sequence.cached = state.length
        return state

    def next_stop(self, sequence: TokenSequence) -> int:
        tracking = self._tracked.get(sequence)
        return min(tracking.stops) if tracking and tracking.stops else len(sequence.tokens)

    def awaited(self, left: Mapping[TokenSequence, int]) -> dict[TokenSequence, int]:
        """Given the tokens that each sequence has `left`, the fewest that each leader must
        compute before it, or a sequence that waits for its prefix, has read a whole prompt."""
        soonest: dict[TokenSequence, int] = {}
        for tracking in self._tracked.values() if left else ():
            leader, length = tracking.leader or (None, 0)
            if leader and leader in left and leader.state and leader.state.length < length:
                own = len(tracking.prompt) - leader.state.length
                soonest[leader] = min(own, soonest.get(leader, left[leader]))
        return soonest

    def stepped(self, sequence: TokenSequence, state: SequenceState) -> None:
        if tracking := self._tracked.get(sequence):
            # A bidirectional span runs past any stops within it.
            for at in [at for at in tracking.stops if at <= state.length]:
                self._keep(sequence, tracking.stops.pop(at))
            if sequence.wants_snapshot and not self._store.cuts_anywhere:
                self._keep(sequence, _Stop.SPARE)
            sequence.wants_snapshot = False

    def pause(self, sequence: TokenSequence) -> None:
        """A running sequence is about to lose its state, which is valid."""
        if (tracking := self._tracked.get(sequence)) and sequence.state:
            self.stepped(sequence, sequence.state)
            computed = sequence.keys(sequence.state.length)
            self.cache.keep(
                computed, sequence.state, reply_start=tracking.reply_start, marks=tracking.marks
            )
            self.cache.thin(computed, self._boundaries(sequence, tracking), sequence.cached or 0)
            if len(computed) > len(tracking.prompt):
                tracking.prompt, tracking.hashes = computed, None
            tracking.stops.clear()
            tracking.tried_disk = False

    def leave(self, sequence: TokenSequence) -> None:
        self._tracked.pop(sequence, None)
        if self._loading and self._loading[0] is sequence:
            self._loading[1].close()
            self._loading = None

    def _alike(
        self, prompt: Keys, running: Iterable[TokenSequence]
    ) -> list[tuple[int, TokenSequence, SequenceState]]:
        found = [
            (common_length(prompt, self._tracked[sequence].prompt), sequence, sequence.state)
            for sequence in running
            if sequence in self._tracked and sequence.state
        ]
        return sorted(found, key=lambda each: -each[0])

    def _plan_stops(self, sequence: TokenSequence, tracking: _Tracking, match: PrefixMatch) -> None:
        start, end, nearest = match.length, len(tracking.prompt), match.nearest
        diverged = nearest is not None and match.common < min(end, len(nearest.keys))
        if diverged and sequence.cached is None:
            sequence.diverged_at = match.common
        # The client rewrote that reply, so no prompt will ever hold it as it was generated.
        rewritten = diverged and nearest is not None and match.common >= nearest.reply_start
        if self._store.cuts_anywhere:
            return
        if nearest and rewritten:
            nearest.spare = not nearest.branch
        for at in self._boundaries(sequence, tracking):
            if max(start, MIN_TOKENS - 1) < at <= end:
                tracking.stops[at] = _Stop.BOUNDARY
        if diverged and not rewritten and match.common >= start + MIN_TOKENS:
            self._stop_near(tracking, match.common, start)
        # Text tends to change near the end of a part, as a system text's folder and date do.
        for previous, boundary in pairwise([0, *sorted(self._boundaries(sequence, tracking))]):
            distance = MIN_TOKENS
            while (at := boundary - distance) >= max(
                start + self._least_spared, previous + MIN_TOKENS
            ):
                at = min(sequence.past_content(at), boundary)
                if not any(0 <= at - stop < distance // 2 for stop in tracking.stops):
                    tracking.stops[at] = _Stop.SPARE
                distance *= SPARE_SPACING

    def _boundaries(self, sequence: TokenSequence, tracking: _Tracking) -> Sequence[int]:
        return sequence.boundaries or (tracking.reply_start,)

    def _stop_near(self, tracking: _Tracking, length: int, start: int) -> int:
        """Make a branch at `length`, or of a stop that comes just before it anyway."""
        near = (at for at in tracking.stops if max(start, length - MIN_TOKENS) < at <= length)
        at = max(near, default=length)
        tracking.stops[at] = _Stop.BRANCH
        return at

    def _keep(self, sequence: TokenSequence, stop: _Stop) -> None:
        assert sequence.state
        self.cache.keep(
            sequence.keys(sequence.state.length),
            sequence.state,
            spare=stop is _Stop.SPARE,
            branch=stop is _Stop.BRANCH,
            reply_start=self._tracked[sequence].reply_start,
            marks=self._tracked[sequence].marks,
        )
