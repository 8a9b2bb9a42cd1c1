"""Runs the prompts of one call to their ends, for a thread or for an event loop."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from magnitude.engine.core import EngineCore
from magnitude.engine.jobs import Job
from magnitude.engine.request import Delta
from magnitude.errors import BusyError, MagnitudeError
from magnitude.llm.calls import Call, Completion, Preparer
from magnitude.llm.loop_event import LoopEvent

_RETRY_SECONDS = 0.1
"""How often a batch tries a full queue again. A thread also wakes this often, for Ctrl-C."""


def is_batch(given: object) -> bool:
    """Whether it is a list of prompts or of conversations, and not of token ids or messages."""
    if isinstance(given, np.ndarray):
        return given.size > 0 and isinstance(given[0] if given.ndim else None, str | np.ndarray)
    if isinstance(given, str) or not isinstance(given, Sequence) or not given:
        return False
    return isinstance(given[0], Sequence | np.ndarray)


class Batch:
    """One prompt, or a list of them. All are checked before any runs, and one failure ends all."""

    def __init__(self, core: EngineCore, given: Any, param: str) -> None:
        self._core, self._param = core, param
        self._is_list = is_batch(given)
        self._prompts = list(given) if self._is_list else [given]
        self._waiting: deque[tuple[int, Call]] = deque()
        self._running: dict[int, tuple[Call, Job]] = {}
        self._ended: deque[tuple[int, list[Delta] | MagnitudeError]] = deque()
        self._completions: dict[int, Completion] = {}
        self._cancelled = False

    def run(self, preparer: Preparer) -> Completion | list[Completion]:
        """The caller sleeps between requests' ends, leaving its core to kernels."""
        woken: SimpleQueue[None] = SimpleQueue()
        try:
            self._prepare(preparer)
            while self._advance(partial(woken.put, None)):
                with suppress(Empty):
                    woken.get(timeout=_RETRY_SECONDS)
        finally:
            self._cancel()
        return self._result()

    async def run_async(self, preparer: Preparer) -> Completion | list[Completion]:
        """It borrows a thread of the loop's pool to prepare and to read, but none to wait."""
        woken = LoopEvent()
        try:
            await asyncio.to_thread(self._prepare, preparer)
            while await asyncio.to_thread(self._advance, woken.set):
                await woken.wait(None if self._running else _RETRY_SECONDS)
        finally:
            self._cancel()
        return self._result()

    def _prepare(self, preparer: Preparer) -> None:
        prepare = preparer()
        for index, prompt in enumerate(self._prompts):
            if self._cancelled:
                return
            with self._naming(index):
                self._waiting.append((index, prepare(prompt)))

    def _advance(self, wake: Callable[[], None]) -> bool:
        """Reads the requests that have ended, starts others, and returns whether any are left."""
        while self._ended and not self._cancelled:
            index, outcome = self._ended.popleft()
            with self._naming(index):
                if isinstance(outcome, MagnitudeError):
                    raise outcome
                self._completions[index] = self._running.pop(index)[0].completion(outcome)
        # Half of the engine's queue is left to other callers.
        most = max(1, self._core.max_requests // 2)
        while self._waiting and len(self._running) < most and not self._cancelled:
            index, call = self._waiting[0]
            listener = partial(self._listen, index, [], wake)
            try:
                job = self._core.submit(call.request, listener, partial(self._keep, index, call))
            except BusyError:
                if self._is_list:
                    break
                raise
            self._waiting.popleft()
            if self._cancelled:  # The loop's thread may have come too early to see this job.
                job.cancel()
        return bool(self._waiting or self._running)

    def _keep(self, index: int, call: Call, job: Job) -> None:
        self._running[index] = call, job

    def _listen(
        self,
        index: int,
        deltas: list[Delta],
        wake: Callable[[], None],
        event: Delta | MagnitudeError,
    ) -> None:
        if isinstance(event, MagnitudeError):
            self._ended.append((index, event))
        else:
            deltas.append(event)
            if not event.finish_reason:
                return
            self._ended.append((index, deltas))
        wake()

    def _cancel(self) -> None:
        self._cancelled = True
        for _, job in self._running.copy().values():
            job.cancel()

    def _result(self) -> Completion | list[Completion]:
        completions = [self._completions[index] for index in range(len(self._prompts))]
        return completions if self._is_list else completions[0]

    @contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except MagnitudeError as error:
            if self._is_list:
                error.add_note(f"This came from {self._param}[{index}].")
            raise
