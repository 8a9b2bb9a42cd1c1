"""Threads that wait for the disk and for copies of pages, so that the engine thread never does."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
Turns = Generator[None, None, T]
"""Work on the engine thread. It yields whenever a step should run, and returns a `T`."""


class DiskThreads:
    """Like a `ThreadPoolExecutor`, but that takes no work once Python exits, which is when an
    engine that was left open saves its prefixes. `finished` is set after each piece of work."""

    def __init__(self, count: int, finished: threading.Event) -> None:
        self._finished = finished
        self._work: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name="magnitude-disk", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._work.put((work, future))
        return future

    def close(self) -> None:
        for _ in self._threads:
            self._work.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while self._do_next():
            self._finished.set()

    def _do_next(self) -> bool:
        """A function of its own, so that an idle thread holds on to no pages' bytes."""
        if not (item := self._work.get()):
            return False
        work, future = item
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return True


def result_of(future: Future[T]) -> Turns[T]:
    while not future.done():
        yield
    return future.result()
