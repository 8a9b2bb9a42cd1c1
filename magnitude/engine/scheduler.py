"""Decides which tokens each step computes. Holds only integers and lists."""

from collections import deque

from attrs import define, field

from magnitude.engine.state import PageStore, SequenceState, Snapshot, sequence_bytes
from magnitude.errors import InsufficientMemoryError
from magnitude.plan import Span

# While others decode, prefill gets this fraction of a step's rows, so their streams keep moving.
SHARED_PREFILL_DIVISOR = 8
SHARED_PREFILL_MIN_ROWS = 16


@define(eq=False)
class Task:
    """Tokens to compute. After a step that reaches their end, the owner appends or removes."""

    tokens: list[int]
    wanted: int
    """The first position whose output is still needed. Earlier ones only build state."""
    origin: Snapshot | None = None
    """State for a prefix of `tokens[:wanted]`. Borrowed: if it was released, it is recomputed."""
    state: SequenceState | None = field(default=None, init=False)
    """None while the task waits."""


Step = dict[Task, Span]


class Scheduler:
    """First come, first served. The oldest task is never preempted, so work always advances."""

    def __init__(self, store: PageStore, max_rows: int, max_outputs: int) -> None:
        self.store = store
        self.max_rows = max_rows
        self.max_outputs = max_outputs
        self.max_running = min(max_rows, max_outputs)
        self.running: dict[Task, SequenceState] = {}
        """Oldest first, and all older than those that wait."""
        self.waiting: deque[Task] = deque()
        self.preemptions = 0
        self._shared_rows = max(SHARED_PREFILL_MIN_ROWS, max_rows // SHARED_PREFILL_DIVISOR)
        self._crowded = False

    def add(self, task: Task) -> None:
        self.waiting.append(task)

    def remove(self, task: Task) -> None:
        """Forget a task and free its pages."""
        if task in self.running:
            self._stop(task)
        else:
            self.waiting.remove(task)
        self._crowded = False

    def schedule(self) -> Step:
        """Take the pages for one step, which is empty only if there are no tasks.

        Raises `InsufficientMemoryError` if the only task still running cannot get its pages.
        """
        decoding = 0
        for task, state in self.running.items():
            state.settle()
            task.wanted = max(task.wanted, state.length)
            decoding += len(task.tokens) - state.length == 1
        # Every decode has its row set aside; prompts share what is left in order of arrival.
        rows = self.max_rows - decoding
        outputs = self.max_outputs - decoding
        if decoding:
            rows = min(rows, self._shared_rows)

        step: Step = {}
        for task, state in list(self.running.items()):
            if task.state is None:
                break  # Preempted for an older task, as were all after it.
            if len(task.tokens) - state.length == 1:
                self._extend(step, task, state, 1, 1)
            elif span := self._extend(step, task, state, rows, outputs):
                rows -= len(span.tokens)
                outputs -= span.outputs
        while self.waiting and rows and outputs and self._can_admit(self.waiting[0]):
            task = self.waiting.popleft()
            if span := self._extend(step, task, self._start(task), rows, outputs):
                rows -= len(span.tokens)
                outputs -= span.outputs
        return step

    def _can_admit(self, task: Task) -> bool:
        if not self.running:
            return True
        if self._crowded or len(self.running) == self.max_running:
            return False
        # Rows are left over, so every running task already has the pages for all of its tokens.
        shared = task.origin.length if task.origin and not task.origin.released else 0
        needed = sequence_bytes(self.store.groups, len(task.tokens), self.max_rows, shared=shared)
        return needed <= self.store.free_bytes

    def _start(self, task: Task) -> SequenceState:
        if task.origin and not task.origin.released:
            task.state = self.store.restore(task.origin)
        else:
            task.state = self.store.sequence()
        self.running[task] = task.state
        return task.state

    def _stop(self, task: Task) -> None:
        task.state = None
        self.running.pop(task).release()

    def _extend(
        self, step: Step, task: Task, state: SequenceState, rows: int, outputs: int
    ) -> Span | None:
        """Add as much of the task to the step as the limits allow, preempting to find pages."""
        start = state.length
        end = min(len(task.tokens), start + rows, task.wanted + outputs)
        while end > start and task.state is not None:
            try:
                step[task] = span = state.extend(task.tokens[start:end], max(0, end - task.wanted))
                return span
            except InsufficientMemoryError:
                if len(self.running) == 1:
                    raise
                self._preempt_youngest()
        return None

    def _preempt_youngest(self) -> None:
        task = next(reversed(self.running))
        self._stop(task)
        self.waiting.appendleft(task)
        self.preemptions += 1
        # Until some task leaves, admitting it again would only waste its recomputation.
        self._crowded = True
