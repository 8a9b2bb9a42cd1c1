"""Which HTTP status each failure gets. Every protocol wraps these in its own error shape."""

import traceback

from magnitude.errors import (
    BusyError,
    CheckpointError,
    ContextOverflowError,
    MagnitudeError,
    RequestError,
    UnsupportedError,
)
from magnitude.utils.log import log


class HTTPError(MagnitudeError):
    """A refusal that belongs to HTTP rather than to the engine."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def disconnected() -> HTTPError:
    return HTTPError(499, "the client disconnected")


def status_of(error: MagnitudeError) -> int:
    if isinstance(error, HTTPError):
        return error.status
    if isinstance(error, BusyError):
        return 503
    # Clients retry a 5xx, and a checkpoint's broken template will never mend.
    return 400 if isinstance(error, RequestError | CheckpointError | UnsupportedError) else 500


def code_of(error: MagnitudeError) -> str | None:
    if isinstance(error, ContextOverflowError):
        return "context_length_exceeded"
    return error.code if isinstance(error, HTTPError) else None


def report_bug(error: Exception) -> HTTPError:
    """Logs where it happened, but not its message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("a bug in Magnitude raised %s:\n%s", type(error).__name__, frames.rstrip())
    log.debug("the bug in full", exc_info=error)
    return HTTPError(500, "internal error: see the server's log")
