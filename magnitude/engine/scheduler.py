"""Continuous batching with chunked prefill: decides which tokens each step computes.

It reaches a device only through its page pools, so it is tested on fake ones.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any

from magnitude.engine.prefix_sharing import PrefixSharing
from magnitude.engine.sequence import NoRoomForInput, TokenSequence
from magnitude.errors import InsufficientMemoryError
from magnitude.interfaces.executor import Span
from magnitude.kvcache.prefix_cache import PrefixCache, PrefixMatch
from magnitude.kvcache.state import PageStore, SequenceState, Snapshot, sequence_bytes

Step = dict[TokenSequence, Span]
Drafts = Mapping[TokenSequence, Sequence[int]]
Lengths = dict[TokenSequence, int]
Running = Mapping[TokenSequence, SequenceState]
_INPUT_WAIT_SECONDS = 0.005
"""New requests, cancellations and the disk are noticed this often while inputs are awaited."""


class Scheduler:
    """Chooses each step's spans, first come, first served. The oldest sequence is never preempted,
    so work always advances."""

    def __init__(
        self, cache: PrefixCache, max_rows: int, max_outputs: int, chunk_rows: int | None = None
    ) -> None:
        self.store: PageStore = cache.store
        self.max_rows, self._chunk_rows = max_rows, min(chunk_rows or max_rows, max_rows)
        self.max_outputs = max_outputs
        self.max_running = min(self._chunk_rows, max_outputs)
        self.running: dict[TokenSequence, SequenceState] = {}
        """The running sequences, in the order of their admission."""
        self.waiting: deque[TokenSequence] = deque()
        self.preemptions = 0
        self.prompt_limit: int | None = None
        """The most rows that prompts may get in a step, if fewer than the executor takes."""
        self.prompt_rows = 0
        """The rows that prompts got in the last step."""
        self._cache, self._sharing = cache, PrefixSharing(cache, self._chunk_rows)
        self.contended = False
        """Whether the last step had both prompts and streams to choose from."""
        self.unload: Callable[[], bool] = lambda: False
        """Frees what was given memory by `reserve`, and says if there was any."""
        self._crowded = False
        """While this is set, no sequence is admitted until one leaves."""

    def add(self, sequence: TokenSequence) -> None:
        self._sharing.arrive(sequence)
        self.waiting.append(sequence)

    def remove(self, sequence: TokenSequence, *, keep_state: bool = True) -> None:
        """Forget a sequence. With `keep_state`, what it computed goes to the prefix cache."""
        if sequence in self.running:
            self._stop(sequence, keep_state)
        else:
            self.waiting.remove(sequence)
        self._sharing.leave(sequence)
        if not self.running:
            self.store.budget.release_spares()
        self._crowded = False

    def limit(self, size: int) -> None:
        """Change the budget, and evict and preempt until it holds."""
        self.store.budget.limit = size
        self._crowded = False
        while self.store.free_bytes < 0:
            if not self._make_room():
                if not self._cache.saving:
                    break
                self._cache.wait()
        self.store.budget.release_spares()

    def reserve(self, size: int) -> bool:
        """Takes bytes from the budget for something else than pages, or gives them back. It only
        evicts, and refuses if the running sequences hold too much."""
        budget = self.store.budget
        if size > 0 and size > budget.limit - self.store.bytes_held([*self.running.values()]):
            return False
        budget.used += size
        while self.store.free_bytes < 0 and (self._sharing.free_some() or self._cache.saving):
            self._cache.wait()
        budget.release_spares(max(self.store.free_bytes, 0))
        return True

    def schedule(
        self, propose: Callable[[], Drafts] | None = None, beside_streams: int | None = None
    ) -> Step:
        """Take the pages for one step. It is empty if all sequences await the disk or their inputs.

        `propose` is asked for drafts once it is known which sequences run, if no prompt gets
        rows. While any decode, prompts get at most `beside_streams` rows.
        Raises `InsufficientMemoryError` if the only sequence still running cannot get its pages.
        """
        for sequence, state in self.running.items():
            state.settle()
            sequence.wanted = max(sequence.wanted, state.length)
            self._sharing.stepped(sequence, state)
        self._sharing.load_more()
        self._admit()
        ready, awaited = self._ready()
        left = {
            sequence: len(sequence.tokens) - state.length
            for sequence, state in self.running.items()
        }
        prompts = {sequence: count for sequence, count in left.items() if count > 1}
        reading = any(ready.values())
        self.prompt_rows, self.contended = 0, False
        if propose and not (reading and beside_streams != 0):
            streams = {s: state for s, state in self.running.items() if s not in prompts}
            if drafts := self._affordable(propose(), streams):
                self.contended = reading
                self._cache.make_room(0)
                return self._verifying(drafts, streams)

        # Every decode has its row and its output set aside.
        decoding = len(left) - len(prompts)
        # Prompts wait for an eviction, so that streams keep the pages that are left.
        needs = (self.running[s].bytes_needed(min(n, self.max_rows), 0) for s, n in prompts.items())
        waits = not self._cache.make_room(sum(needs)) and decoding
        rows = 0 if waits else self._chunk_rows - decoding
        self.contended = bool(decoding and reading and rows)
        if decoding and beside_streams is not None:
            rows = min(rows, beside_streams)
        shares = self._divide(min(rows, self.prompt_limit or rows), prompts, ready)
        outputs = self.max_outputs - decoding

        step: Step = {}
        for sequence, state in list(self.running.items()):
            if sequence not in prompts:
                self._extend(step, sequence, state, 1, 1)
            elif span := self._extend(step, sequence, state, shares[sequence], outputs):
                outputs -= span.outputs
                self.prompt_rows += len(span.tokens)
        if awaited and not step:
            wait(awaited, _INPUT_WAIT_SECONDS, FIRST_COMPLETED)
        elif not step:
            self._cache.wait()
        return step

    def _ready(self) -> "tuple[Lengths, list[Future[Any]]]":
        """How many of each prompt's next tokens have their inputs, and what the others await.
        The youngest sequences make way for the memory that inputs need, as they do for pages."""
        ready, awaited = {}, list[Future[Any]]()
        for sequence, state in list(self.running.items()):
            start, job = state.length, None
            end = min(len(sequence.tokens), start + self.max_rows)
            while sequence.state and len(sequence.tokens) - start > 1:
                try:
                    end, job = sequence.awaited(start, end)
                except NoRoomForInput as error:
                    # If it would not fit even alone, it fails when it asks for those rows.
                    if error.size <= self.store.budget.limit - self.store.bytes_held([state]):
                        self._preempt()
                        continue
                ready[sequence] = end - start
                awaited += filter(None, [job])
                break
        return ready, awaited

    def _affordable(self, drafts: Drafts, streams: Running) -> Drafts:
        """Drafts may evict, but never preempt."""
        while drafts and self.store.free_bytes < sum(
            state.bytes_needed(1 + len(drafts.get(sequence, ())), len(drafts.get(sequence, ())))
            for sequence, state in streams.items()
        ):
            if not self._cache.evict():
                drafts = {
                    sequence: d[: len(d) // 2] for sequence, d in drafts.items() if len(d) > 1
                }
        return drafts

    def _verifying(self, drafts: Drafts, streams: Running) -> Step:
        step: Step = {}
        for sequence, state in streams.items():
            if sequence.state and (draft := drafts.get(sequence)):
                with suppress(InsufficientMemoryError):  # A device may fill before the budget.
                    step[sequence] = sequence.extend(
                        [sequence.tokens[-1], *draft], 1 + len(draft), len(draft)
                    )
                    sequence.draft = draft
            if sequence not in step:
                self._extend(step, sequence, state, 1, 1)
        return step

    def _divide(self, rows: int, prompts: Lengths, ready: Lengths) -> Lengths:
        """The oldest prompt is sure of half the rows. The rest go to the shortest first, so that
        an agent's next turn does not wait behind another's whole history. A prompt that
        others wait for, to share its prefix, counts as the shortest of them.

        A bidirectional span cannot be divided, so the oldest is taken first, whatever it needs."""
        shares, wishes = dict.fromkeys(prompts, 0), dict.fromkeys(prompts, 0)
        room = self.max_rows - (len(self.running) - len(prompts))
        for sequence, most in ready.items():
            start = self.running[sequence].length
            if not (whole := sequence.whole_span(start)):
                end = min(self._sharing.next_stop(sequence), start + most)
                wishes[sequence] = sequence.causal_end(start, end) - start
            elif most and rows and whole <= room and not any(shares.values()):
                shares[sequence], rows = whole, max(rows - whole, 0)
        if oldest := next((sequence for sequence in prompts if wishes[sequence]), None):
            shares[oldest] = min(wishes[oldest], rows - rows // 2)
            rows -= shares[oldest]
        for sequence in sorted(prompts, key=(prompts | self._sharing.awaited(prompts)).__getitem__):
            more = min(rows, max(wishes[sequence] - shares[sequence], 0))
            shares[sequence] += more
            rows -= more
        return shares

    def _admit(self) -> None:
        for sequence in list(self.waiting):
            if self.running and (self._crowded or len(self.running) == self.max_running):
                return
            match = self._sharing.find(sequence, self.running)
            if match is None:
                continue
            if self.running and not self._fits(sequence, match):
                self._crowded = True
            elif not self._sharing.fetch(sequence, match):
                self.waiting.remove(sequence)
                sequence.state = self.running[sequence] = self._sharing.begin(sequence, match)

    def _fits(self, sequence: TokenSequence, match: PrefixMatch) -> bool:
        """Whether there is room for its prompt and for those that run, with the cache emptied."""
        origin = match.entry.snapshot if match.entry else sequence.origin
        held: list[SequenceState | Snapshot] = list(self.running.values())
        ahead = [(len(each.tokens), state.length) for each, state in self.running.items()]
        ahead = [(end, start) for end, start in ahead if end - start > 1]
        if origin and not origin.released:
            held.append(origin)
            ahead.append((len(sequence.tokens), match.length or origin.length))
        else:
            ahead.append((len(sequence.tokens), 0))
        groups, store = self.store.groups, self.store
        needed = sum(sequence_bytes(groups, end, self.max_rows, shared=n) for end, n in ahead)
        return needed <= store.free_bytes or needed <= store.budget.limit - store.bytes_held(held)

    def _stop(self, sequence: TokenSequence, keep_state: bool = True) -> None:
        if keep_state:
            self._sharing.pause(sequence)
        state, sequence.state = self.running.pop(sequence), None
        sequence.wanted = max(
            sequence.wanted, state.length
        )  # Or it would repeat its last step's outputs.
        state.release()

    def _extend(
        self, step: Step, sequence: TokenSequence, state: SequenceState, rows: int, outputs: int
    ) -> Span | None:
        """Add as much of the sequence to the step as the limits allow, making room for its
        pages."""
        start = state.length
        end = min(len(sequence.tokens), start + rows, sequence.wanted + outputs)
        while end > start and sequence.state is not None:
            try:
                step[sequence] = span = sequence.extend(
                    sequence.tokens[start:end].tolist(), max(0, end - sequence.wanted)
                )
                return span
            except InsufficientMemoryError:
                if not self._make_room():
                    if not self._cache.saving:
                        raise
                    break
        return None

    def _make_room(self) -> bool:
        if self._sharing.free_some():
            return True
        if self._cache.saving:
            return False
        if len(self.running) < 2:
            return self.unload()
        self._preempt()
        return True

    def _preempt(self) -> None:
        youngest = next(reversed(self.running))
        self._stop(youngest)
        self.waiting.appendleft(youngest)
        self.preemptions += 1
        self._crowded = True  # Admitting it again at once would only waste its recomputation.
