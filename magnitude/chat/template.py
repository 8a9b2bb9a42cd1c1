"""Renders a checkpoint's chat template within limits of time and memory.

Jinja's sandbox keeps a template from running code, but not from computing `9 ** 9 ** 9` or padding
a string to a terabyte, and one such step cannot be interrupted. So it renders in a child process,
which can be killed, and which also leaves this interpreter's lock to the engine.
"""

import json
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

from magnitude.errors import CheckpointError, RequestError
from magnitude.report import size_text

MAX_SECONDS = 10.0
MAX_MEMORY = 500_000_000
_WATCH_SECONDS = 0.02


class ChatTemplate:
    """Safe to share between threads. Its process starts on first use, and again after a kill."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._lock = threading.Lock()
        self._renderer: _Renderer | None = None

    def render(self, /, **variables: object) -> str:
        with self._lock:
            if self._renderer is None or not self._renderer.alive:
                self._renderer = _Renderer()
            reply = self._renderer.ask({"source": self.source, "variables": variables})
        if "text" in reply:
            return reply["text"]
        if "refused" in reply:
            reason = _one_line(reply["refused"])
            raise RequestError(f"the chat template refuses these messages: {reason}", "messages")
        raise CheckpointError(f"the model's chat template failed: {_one_line(reply['broken'])}")


class _Renderer:
    def __init__(self) -> None:
        # On Windows a virtual environment's python is a launcher, whose memory says nothing.
        python = getattr(sys, "_base_executable", sys.executable)
        program = Path(__file__).with_name("renderer.py")
        self._process = subprocess.Popen(
            [python, "-I", "-S", program, *map(_folder_holding, ("jinja2", "markupsafe"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._stop = weakref.finalize(self, _stop, self._process)
        self._failure = "its process ended unexpectedly"

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Mapping[str, object]) -> dict[str, str]:
        assert self._process.stdin and self._process.stdout
        answered = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(answered,), daemon=True)
        watcher.start()
        line = b""
        try:
            with suppress(OSError):
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
                line = self._process.stdout.readline()
        finally:
            answered.set()
            watcher.join()
            # Also when interrupted, or the unread reply would answer the next request.
            if not line.endswith(b"\n"):
                self._stop()
        return dict(json.loads(line)) if line.endswith(b"\n") else {"broken": self._failure}

    def _watch(self, answered: threading.Event) -> None:
        deadline = time.monotonic() + MAX_SECONDS
        with suppress(psutil.Error):
            while not answered.wait(_WATCH_SECONDS):
                if time.monotonic() > deadline:
                    self._failure = f"it ran for more than {MAX_SECONDS:g} s"
                elif psutil.Process(self._process.pid).memory_info().rss > MAX_MEMORY:
                    self._failure = f"it took more than {size_text(MAX_MEMORY)} of memory"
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


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
