"""Carries the output of one request's jobs from the engine thread to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from magnitude.engine.request import Delta
from magnitude.engine.runner import Job, Runner
from magnitude.errors import MagnitudeError
from magnitude.server.service import Work

REST_SECONDS = 0.04
"""The pause after a stream's write. Each waking of the loop stalls a kernel thread, and so all of
them, for about 0.3 ms: too much to spend on every token of a fast model."""


class Generation:
    """Submits all of the work or, raising the engine's refusal, none of it."""

    def __init__(
        self, runner: Runner, work: Work, streamed: bool, on_close: Callable[["Generation"], None]
    ) -> None:
        self.prompt_tokens = work.prompt_tokens
        self.generated_tokens = 0
        self.unfinished = set(range(len(work.requests)))
        self.first_token_time: float | None = None
        self._streamed = streamed
        self._wake_on_token = streamed
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._events: deque[tuple[int, Delta | MagnitudeError]] = deque()
        self._ready = asyncio.Event()
        self._jobs: list[Job] = []
        try:
            for choice, request in enumerate(work.requests):
                self._jobs.append(runner.submit(request, partial(self._listen, choice)))
        except BaseException:
            self.close()
            raise

    async def wait(self) -> None:
        """Returns when there may be something to take."""
        await self._ready.wait()
        self._ready.clear()
        if self._streamed:
            self._wake_on_token = False
            self._loop.call_later(REST_SECONDS, self._end_rest)

    def take(self) -> Iterator[tuple[int, Delta]]:
        """The deltas that have arrived, each with its choice. Raises the error that ended a job."""
        while self._events:
            choice, event = self._events.popleft()
            if isinstance(event, MagnitudeError):
                raise event
            self.generated_tokens += len(event.tokens)
            if event.finish_reason:
                self.unfinished.discard(choice)
            yield choice, event

    def fail(self, error: MagnitudeError) -> None:
        self._events.append((0, error))
        self._ready.set()

    def close(self) -> None:
        for choice, job in enumerate(self._jobs):
            if choice in self.unfinished:
                job.cancel()
        self._on_close(self)

    def _end_rest(self) -> None:
        # In this order, and the reverse in `_listen`, no token can be missed by both threads.
        self._wake_on_token = True
        if self._events:
            self._ready.set()

    def _listen(self, choice: int, event: Delta | MagnitudeError) -> None:
        """Runs on the engine thread."""
        if self.first_token_time is None:
            self.first_token_time = time.monotonic()
        self._events.append((choice, event))
        if self._wake_on_token or isinstance(event, MagnitudeError) or event.finish_reason:
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                self._loop.call_soon_threadsafe(self._ready.set)
