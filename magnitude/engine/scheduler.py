"""Decides which tokens each step computes. Holds only integers and lists."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from magnitude.engine.prefixes.cache import Match, PrefixCache
from magnitude.engine.prefixes.sharing import Sharing
from magnitude.engine.state import PageStore, SequenceState, Snapshot, sequence_bytes
from magnitude.engine.task import Task
from magnitude.errors import InsufficientMemoryError
from magnitude.plan import Span

# While others decode, prefill gets this fraction of a step's rows, so their streams keep moving.
SHARED_PREFILL_DIVISOR = 8
SHARED_PREFILL_MIN_ROWS = 16


Step = dict[Task, Span]
Drafts = Mapping[Task, Sequence[int]]


class Scheduler:
    """First come, first served. The oldest task is never preempted, so work always advances."""

    def __init__(self, cache: PrefixCache, max_rows: int, max_outputs: int) -> None:
        self.store: PageStore = cache.store
        self.max_rows = max_rows
        self.max_outputs = max_outputs
        self.max_running = min(max_rows, max_outputs)
        self.running: dict[Task, SequenceState] = {}
        """In the order of their admission."""
        self.waiting: deque[Task] = deque()
        self.preemptions = 0
        self.prompt_limit: int | None = None
        """The most rows that prompts may get in a step, if fewer than the plan takes."""
        self.prompt_rows = 0
        """How many they got in the last one."""
        self._sharing = Sharing(cache)
        self._shared_rows = max(SHARED_PREFILL_MIN_ROWS, max_rows // SHARED_PREFILL_DIVISOR)
        self._crowded = False
        """No task is admitted until one leaves."""

    def add(self, task: Task) -> None:
        self._sharing.arrive(task)
        self.waiting.append(task)

    def remove(self, task: Task, *, sound: bool = True) -> None:
        """Forget a task. What it computed goes to the cache, if its last step was `sound`."""
        if task in self.running:
            self._stop(task, sound)
        else:
            self.waiting.remove(task)
        self._sharing.leave(task)
        if not self.running:
            self.store.budget.release_spares()
        self._crowded = False

    def limit(self, size: int) -> None:
        """Change the budget, and evict and preempt until it holds."""
        self.store.budget.limit = size
        self._crowded = False
        while self.store.free_bytes < 0 and self._make_room():
            pass
        self.store.budget.release_spares()

    def schedule(self, propose: Callable[[], Drafts] | None = None) -> Step:
        """Take the pages for one step. It is empty if all tasks are waiting for the disk.

        `propose` is asked for drafts once it is known which tasks run.
        Raises `InsufficientMemoryError` if the only task still running cannot get its pages.
        """
        for task, state in self.running.items():
            state.settle()
            task.wanted = max(task.wanted, state.length)
            self._sharing.stepped(task, state)
        self._sharing.load_more()
        self._admit()
        self.prompt_rows = 0
        if propose and (drafts := self._affordable(propose())):
            return self._verifying(drafts)

        left = {task: len(task.tokens) - state.length for task, state in self.running.items()}
        prompts = {task: count for task, count in left.items() if count > 1}
        # Every decode has its row and its output set aside.
        decoding = len(left) - len(prompts)
        rows = min(self.max_rows - decoding, self._shared_rows if decoding else self.max_rows)
        shares = self._divide(min(rows, self.prompt_limit or rows), prompts)
        outputs = self.max_outputs - decoding

        step: Step = {}
        for task, state in list(self.running.items()):
            if task not in prompts:
                self._extend(step, task, state, 1, 1)
            elif span := self._extend(step, task, state, shares[task], outputs):
                outputs -= span.outputs
                self.prompt_rows += len(span.tokens)
        return step

    def _affordable(self, drafts: Drafts) -> Drafts:
        """Drafts may evict, but never preempt."""
        while drafts and self.store.free_bytes < sum(
            state.bytes_needed(1 + len(drafts.get(task, ())), len(drafts.get(task, ())))
            for task, state in self.running.items()
        ):
            if not self._sharing.cache.evict():
                drafts = {task: d[: len(d) // 2] for task, d in drafts.items() if len(d) > 1}
        return drafts

    def _verifying(self, drafts: Drafts) -> Step:
        step: Step = {}
        for task, state in list(self.running.items()):
            if task.state and (draft := drafts.get(task)):
                with suppress(InsufficientMemoryError):  # A device may fill before the budget.
                    step[task] = state.extend([task.tokens[-1], *draft], 1 + len(draft), len(draft))
                    task.draft = draft
            if task not in step:
                self._extend(step, task, state, 1, 1)
        return step

    def _divide(self, rows: int, prompts: dict[Task, int]) -> dict[Task, int]:
        """The oldest prompt is sure of half the rows. The rest go to the shortest first, so that
        an agent's next turn does not wait behind another's whole history. A prompt is as short as
        the shortest that waits for its start."""
        wishes = {
            task: self._sharing.next_stop(task) - self.running[task].length for task in prompts
        }
        shares = dict.fromkeys(prompts, 0)
        if oldest := next(iter(prompts), None):
            shares[oldest] = min(wishes[oldest], rows - rows // 2)
            rows -= shares[oldest]
        for task in sorted(prompts, key=(prompts | self._sharing.awaited(prompts)).__getitem__):
            more = min(rows, wishes[task] - shares[task])
            shares[task] += more
            rows -= more
        return shares

    def _admit(self) -> None:
        for task in list(self.waiting):
            if self.running and (self._crowded or len(self.running) == self.max_running):
                return
            match = self._sharing.find(task, self.running)
            if match is None:
                continue
            if self.running and not self._fits(task, match):
                self._crowded = True
            elif not self._sharing.fetch(task, match):
                self.waiting.remove(task)
                task.state = self.running[task] = self._sharing.begin(task, match)

    def _fits(self, task: Task, match: Match) -> bool:
        """Whether there is room for its prompt and for those that run, with the cache emptied."""
        origin = match.entry.snapshot if match.entry else task.origin
        held: list[SequenceState | Snapshot] = list(self.running.values())
        ahead = [(len(each.tokens), state.length) for each, state in self.running.items()]
        ahead = [(end, start) for end, start in ahead if end - start > 1]
        if origin and not origin.released:
            held.append(origin)
            ahead.append((len(task.tokens), match.length or origin.length))
        else:
            ahead.append((len(task.tokens), 0))
        groups, store = self.store.groups, self.store
        needed = sum(sequence_bytes(groups, end, self.max_rows, shared=n) for end, n in ahead)
        return needed <= store.free_bytes or needed <= store.budget.limit - store.bytes_held(held)

    def _stop(self, task: Task, sound: bool = True) -> None:
        if sound:
            self._sharing.pause(task)
        state, task.state = self.running.pop(task), None
        task.wanted = max(task.wanted, state.length)  # Or it would repeat its last step's outputs.
        state.release()

    def _extend(
        self, step: Step, task: Task, state: SequenceState, rows: int, outputs: int
    ) -> Span | None:
        """Add as much of the task to the step as the limits allow, making room for its pages."""
        start = state.length
        end = min(len(task.tokens), start + rows, task.wanted + outputs)
        while end > start and task.state is not None:
            try:
                step[task] = span = state.extend(task.tokens[start:end], max(0, end - task.wanted))
                return span
            except InsufficientMemoryError:
                if not self._make_room():
                    raise
        return None

    def _make_room(self) -> bool:
        if self.store.budget.release_spares() or self._sharing.free_some():
            return True
        if len(self.running) < 2:
            return False
        youngest = next(reversed(self.running))
        self._stop(youngest)
        self.waiting.appendleft(youngest)
        self.preemptions += 1
        self._crowded = True  # Admitting it again at once would only waste its recomputation.
        return True
