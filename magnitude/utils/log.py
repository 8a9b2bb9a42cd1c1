"""Notices and progress. Both go to standard error, so standard output stays the answer."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("magnitude")

Watcher = Callable[[str, float, float], None]
"""A callback for a task's description, the amount done and the total. Raising ends the task."""
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def notice(message: str) -> None:
    """Tell the user about a choice made for them. Silence it through the `magnitude` logger."""
    log.warning("%s", message)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Also tell `watcher` of any `progress` that this thread starts."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Show a bar on a terminal, or one line elsewhere. Yields a function that advances it."""
    watcher, done, lock = _watcher.get(), 0.0, threading.Lock()
    with _bar(description, total) as advance_bar:

        def advance(amount: float) -> None:
            nonlocal done
            advance_bar(amount)
            if watcher:
                with lock:
                    done += amount
                    watcher(description, done, total)

        advance(0)
        yield advance


@contextmanager
def _bar(description: str, total: float) -> Iterator[Callable[[float], None]]:
    if not (sys.stderr and sys.stderr.isatty() and log.isEnabledFor(logging.WARNING)):
        log.info("%s...", description)
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as bars:
        task = bars.add_task(escape(description), total=total)
        yield lambda amount: bars.advance(task, amount)


def size_text(count: float) -> str:
    """A byte count in decimal units, such as `1.06 GB`."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * size:
            return f"{count / size:.3g} {unit}"
    return f"{count:.0f} bytes"
