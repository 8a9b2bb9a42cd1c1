"""Long work that the server's exit does not wait for."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from magnitude.utils.log import Watcher, watching

T = TypeVar("T")


class Stopped(BaseException):
    """For a watcher to raise. Like an interrupt, it passes the handlers that retry or make do."""


async def watched(work: Callable[[], T], watcher: Watcher) -> T | None:
    """None if it was stopped. A pool's thread would not do, since Python joins those at exit."""
    future: Future[T | None] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            with watching(watcher):
                future.set_result(work())
        except Stopped:
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="magnitude-dashboard", daemon=True).start()
    return await asyncio.wrap_future(future)
