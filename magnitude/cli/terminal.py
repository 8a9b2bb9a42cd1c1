"""Plain output. Text from a model or a checkpoint must never drive the terminal."""

import io
import json
import logging
import os
import sys
from collections.abc import Sequence

from magnitude.utils.log import log

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_VISIBLE = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"} | {0x0D: ""}


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` each time, since a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is None:  # `print` would put the line in the answer instead
            return
        try:
            print(self.format(record).translate(_VISIBLE), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def set_up() -> None:
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            # Files and pipes would get the locale's encoding, which on Windows lacks most letters.
            settled = stream.isatty() or os.environ.get("PYTHONIOENCODING", "").partition(":")[0]
            stream.reconfigure(encoding=None if settled else "utf-8", errors=errors)
    if not any(isinstance(handler, _StderrHandler) for handler in log.handlers):
        log.addHandler(_StderrHandler())
    log.setLevel(logging.INFO)
    # Some libraries give the root logger a handler, which would repeat every line.
    log.propagate = False


def write(text: str) -> None:
    print(text.translate(_VISIBLE), end="", flush=True)


def write_json(data: object, indent: int | None = 2) -> None:
    write(json.dumps(data, indent=indent) + "\n")


def write_aside(text: str) -> None:
    """What is no part of the answer: on standard error, and faint on a terminal."""
    if text and sys.stderr:
        faint = sys.stderr.isatty() and os.name == "posix" and not os.environ.get("NO_COLOR")
        shown = text.translate(_VISIBLE)
        print(f"\x1b[2m{shown}\x1b[22m" if faint else shown, end="", file=sys.stderr, flush=True)


def drop_unwritable_output() -> None:
    """Discards output, which Python would otherwise retry at exit, changing the exit status."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show_error(error: Exception | str) -> None:
    log.error("error: %s", " ".join(line.strip() for line in str(error).splitlines()))


def write_table(rows: Sequence[Sequence[str]], align: str) -> None:
    """`align` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)
        )
        write("  ".join(cells).rstrip() + "\n")
