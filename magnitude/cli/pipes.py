"""Tells a pipe that text will come through from one that a script has merely left open."""

import os
import stat
import sys
import time
from contextlib import suppress
from pathlib import Path

from magnitude.utils.log import log, notice

PATIENCE_SECONDS = 5


def has_input(descriptor: int) -> bool:
    """Whether to read it to its end, which may come at once."""
    if not _is_readable(descriptor):
        return False
    if _answers(descriptor):
        return True
    if _is_in_pipeline(descriptor):
        log.info("Waiting for the piped text ...")
        return True
    notice(
        f"Nothing was piped in within {PATIENCE_SECONDS} s, so the prompt goes alone. "
        f"Redirect standard input from {os.devnull} to skip the wait."
    )
    return False


def _is_in_pipeline(descriptor: int) -> bool:
    """A shell keeps neither end of a pipe that it lays between two commands, while a pipe that is
    just inherited or left open is the parent's too. Only Linux shows this."""
    pipe = os.fstat(descriptor)
    if stat.S_ISFIFO(pipe.st_mode):
        with suppress(OSError):
            held = Path(f"/proc/{os.getppid()}/fd").iterdir()
            return not any(os.path.samestat(pipe, each.stat()) for each in held)
    return False


if sys.platform == "win32":
    import _winapi
    import msvcrt

    def _is_readable(descriptor: int) -> bool:
        return True

    def _answers(descriptor: int) -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        with suppress(OSError):  # It is a file, or a pipe that has ended.
            while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0]:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.02)
        return True

else:
    import fcntl
    import select

    def _is_readable(descriptor: int) -> bool:
        """`nohup` replaces a terminal with a descriptor that can only be written."""
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY

    def _answers(descriptor: int) -> bool:
        return bool(select.select([descriptor], [], [], PATIENCE_SECONDS)[0])
