"""Which HTTP status each failure gets. Every protocol wraps these in its own error shape."""

from magnitude.engine.request import BusyError
from magnitude.errors import CheckpointError, MagnitudeError, RequestError


class HTTPError(MagnitudeError):
    """A refusal that belongs to HTTP rather than to the engine."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: MagnitudeError) -> int:
    if isinstance(error, HTTPError):
        return error.status
    if isinstance(error, BusyError):
        return 503
    # Clients retry a 5xx, and a checkpoint's broken template will never mend.
    return 400 if isinstance(error, RequestError | CheckpointError) else 500
