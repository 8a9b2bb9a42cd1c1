"""Waiting for the engine thread from another."""

from collections.abc import Callable, Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from magnitude.engine.jobs import Job
from magnitude.engine.request import Delta, Listener
from magnitude.errors import MagnitudeError

T = TypeVar("T")

# On Windows, Ctrl-C does not interrupt a wait that has no timeout.
_WAKE_SECONDS = 0.25


def receive(events: "SimpleQueue[T | MagnitudeError]") -> T:
    """The next event, raised if it is an error."""
    while True:
        try:
            event = events.get(timeout=_WAKE_SECONDS)
        except Empty:
            continue
        if isinstance(event, MagnitudeError):
            raise event
        return event


class DeltaStream(Iterator[Delta]):
    """A request's deltas. Closing, dropping or interrupting it cancels the request."""

    owner: object = None
    """Something that must not be collected while the stream is in use."""
    _job: Job | None = None

    def __init__(self, submit: Callable[[Listener, Callable[[Job], None]], Job]) -> None:
        self._events: SimpleQueue[Delta | MagnitudeError] = SimpleQueue()
        try:
            submit(self._events.put, partial(setattr, self, "_job"))
        except BaseException:
            self.close()
            raise

    def __next__(self) -> Delta:
        if self._job is None:
            raise StopIteration
        try:
            delta = receive(self._events)
        except BaseException:
            self.close()
            raise
        if delta.finish_reason:
            self.close()
        return delta

    def close(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.cancel()
            # A cancelled job says no more, so a reader on another thread would wait for ever.
            self._events.put(MagnitudeError("the request was cancelled"))

    def __del__(self) -> None:
        self.close()
