"""Slow work for the main thread, where a signal can interrupt it: loading and unloading."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")

# Windows runs signal handlers only between waits.
_WAKE_SECONDS = 0.5


class MainThreadQueue:
    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def post(self, task: Callable[[], object]) -> None:
        """Queues a task without waiting for it. What it raises, `work` raises."""
        self._queue.put(task)

    async def run(self, function: Callable[[], T]) -> T:
        future: Future[T] = Future()

        def task() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self.post(task)
        return await asyncio.wrap_future(future)

    def work(self, until: threading.Event) -> None:
        while not until.is_set():
            with suppress(Empty):
                self._queue.get(timeout=_WAKE_SECONDS)()
