"""Runs a program that others' input could hang, bloat or crash, in a process of its own."""

import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from magnitude.utils import worker_main
from magnitude.utils.log import size_text

_WATCH_SECONDS = 0.02


class WorkerError(Exception):
    """There is no answer. That may not last, so nothing should remember it."""

    def __init__(self, limit: str | None, mishap: str = "ended unexpectedly") -> None:
        super().__init__(limit or f"its process {mishap}")
        self.past_limit = limit is not None


class WorkerProcess:
    """A sandboxed process, started on first use and after a kill. Safe to share between threads."""

    def __init__(self, program: Path, packages: Sequence[str]) -> None:
        """`program` is a Python file with a function `answer`: see `worker_main`."""
        self._program = program
        self._packages = packages
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def ask(self, request: Mapping[str, object], seconds: float, memory: int) -> dict[str, Any]:
        """A process that dies is given a second try, since something else may have killed it."""
        with self._lock:
            try:
                return self._started().ask(request, seconds, memory)
            except WorkerError as error:
                if error.past_limit:
                    raise
            return self._started().ask(request, seconds, memory)

    def _started(self) -> "_Child":
        if self._child is None or not self._child.alive:
            try:
                self._child = _Child([self._program, *map(_folder_holding, self._packages)])
            except OSError as error:
                raise WorkerError(None, f"did not start: {error.strerror}") from error
        return self._child


class _Child:
    def __init__(self, arguments: Sequence[Path]) -> None:
        # On Windows a virtual environment's python is a launcher, whose memory says nothing.
        python = getattr(sys, "_base_executable", sys.executable)
        self._process = subprocess.Popen(
            [python, "-I", "-S", worker_main.__file__, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._stop = weakref.finalize(self, _stop, self._process)
        self._limit: str | None = None

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Mapping[str, object], seconds: float, memory: int) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        answered = threading.Event()
        watcher = threading.Thread(
            target=self._watch, args=(answered, seconds, memory), daemon=True
        )
        watcher.start()
        reply: dict[str, Any] | None = None
        try:
            with suppress(OSError, EOFError):
                worker_main.send(self._process.stdin, request)
                reply = worker_main.receive(self._process.stdout)
        finally:
            answered.set()
            watcher.join()
            # Also when interrupted, or the unread reply would answer the next request.
            if reply is None:
                self._stop()
        if reply is None:
            raise WorkerError(self._limit)
        return reply

    def _watch(self, answered: threading.Event, seconds: float, memory: int) -> None:
        deadline = time.monotonic() + seconds
        with suppress(psutil.Error):
            while not answered.wait(_WATCH_SECONDS):
                if time.monotonic() > deadline:
                    self._limit = f"it ran for more than {seconds:g} s"
                elif psutil.Process(self._process.pid).memory_info().rss > memory:
                    self._limit = f"it took more than {size_text(memory)} of memory"
                else:
                    continue
                self._process.kill()
                return


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:
        process.kill()


def _folder_holding(package: str) -> Path:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return Path(spec.origin).parents[1]
