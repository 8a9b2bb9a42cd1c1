"""A request's deltas, for `async for`."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Generic, Self, TypeVar, cast

from magnitude.engine.core import EngineCore
from magnitude.engine.jobs import Job
from magnitude.engine.request import Delta
from magnitude.errors import MagnitudeError
from magnitude.llm.calls import Call
from magnitude.llm.loop_event import LoopEvent

D = TypeVar("D", bound=Delta, covariant=True)
_Events = deque[Delta | MagnitudeError]


class _Submission:
    """All that other threads know of a stream, which could not be dropped while they held it."""

    call: Call

    def __init__(self) -> None:
        self.events, self.woken, self.closed = _Events(), LoopEvent(), False
        self._job: Job | None = None

    def submit(self, core: EngineCore, prepare: Callable[[], Call]) -> None:
        self.call = prepare()
        if not self.closed:
            listener = partial(_listen, self.events, self.woken)
            core.submit(self.call.request, listener, partial(setattr, self, "_job"))
        if self.closed:
            self.cancel()

    def cancel(self) -> None:
        self.closed = True
        if self._job:
            self._job.cancel()


class AsyncStream(Generic[D]):
    """Leaving a loop over it, cancelling its reader, closing or dropping it cancels the request."""

    def __init__(self, owner: object) -> None:
        """`owner` must not be collected while the stream is in use."""
        self._owner, self._submission = owner, _Submission()

    async def open(self, core: EngineCore, prepare: Callable[[], Call]) -> Self:
        try:
            await asyncio.to_thread(self._submission.submit, core, prepare)
        except BaseException:
            self._submission.cancel()
            raise
        return self

    def __aiter__(self) -> AsyncIterator[D]:
        return _Iteration(self)

    async def __anext__(self) -> D:
        submission = self._submission
        try:
            while not (submission.events or submission.closed):
                await submission.woken.wait()
            if submission.closed:
                raise StopAsyncIteration
            if isinstance(event := submission.events.popleft(), MagnitudeError):
                raise event
            submission.closed, call = event.finish_reason is not None, submission.call
            read = partial(call.read, event)
            delta = await asyncio.to_thread(read) if call.read_blocks else read()
        except BaseException:
            submission.cancel()
            raise
        return cast(D, delta)

    async def aclose(self) -> None:
        self._submission.cancel()
        self._submission.woken.set()  # Another task may be waiting for a delta.

    def __del__(self) -> None:
        self._submission.cancel()


class _Iteration(AsyncIterator[D]):
    """Only the loop holds this, so it goes when the loop is left, even if the stream has a name.
    An async generator would be cleaned up later, and only while the event loop runs."""

    def __init__(self, stream: AsyncStream[D]) -> None:
        self._stream = stream

    async def __anext__(self) -> D:
        return await anext(self._stream)

    def __del__(self) -> None:
        self._stream._submission.cancel()


def _listen(events: _Events, woken: LoopEvent, event: Delta | MagnitudeError) -> None:
    events.append(event)
    woken.set()
