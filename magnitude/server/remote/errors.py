"""Turns a remote server's errors into ours, with nothing of the key in them."""

import re
from contextlib import suppress

from magnitude.errors import ContextOverflowError, MagnitudeError, RequestError
from magnitude.server.controls.remotes import Remote
from magnitude.server.http.body import parse_object
from magnitude.server.http.errors import HTTPError

_SHOWN_CHARACTERS = 500
_TELLING_CHARACTERS = 6
"""Servers that mask a key still show about this much of it."""
_SIZES = re.compile(r"prompt is too long: ([0-9]{1,12}) tokens > ([0-9]{1,12}) maximum")
_OVERFLOW = re.compile(r"prompt is too long|maximum context length|exceeds the available context")


class RemoteOverflowError(ContextOverflowError):
    """An overflow that is worded so that agents compact, though the sizes are not known."""

    def __init__(self, remote: Remote) -> None:
        RequestError.__init__(self, f"prompt is too long for {remote.name}")


def failure(remote: Remote, what: str) -> HTTPError:
    """A remote model's failure. It is logged, so `what` must not quote the remote server."""
    return HTTPError(502, f"{remote.name} {what}")


def refusal(remote: Remote, status: int, body: bytes) -> MagnitudeError:
    message, code = _explanation(body)
    if status in (401, 403):
        problem = "refused the key" if remote.key else "needs a key: give --remote a key-env"
        # Not a 401, which the client would take to be about its own key.
        return HTTPError(400, f"{remote.name} {problem} (status {status})")
    if sizes := _SIZES.search(message):
        return ContextOverflowError(int(sizes[1]), int(sizes[2]))
    if code == "context_length_exceeded" or _OVERFLOW.search(message):
        return RemoteOverflowError(remote)
    if status in (429, 503, 529):
        return HTTPError(503, f"{remote.name} is busy or over its quota (status {status})")
    if status == 200:
        return failure(remote, "failed in the middle of its answer")
    if not 400 <= status < 500 or status == 408:
        return failure(remote, f"answered with status {status}")
    shown = message[:_SHOWN_CHARACTERS]
    reason = f": {shown}" if shown and not _shows_key(remote, shown) else ""
    return RequestError(f"{remote.name} refused the request with status {status}{reason}")


def _explanation(body: bytes) -> tuple[str, object]:
    with suppress(MagnitudeError):
        match parse_object(body):
            case {"error": {"message": str(message)} as error}:
                return message, error.get("code")
            case {"error": str(message)} | {"message": str(message)} | {"detail": str(message)}:
                return message, None
    return "", None


def _shows_key(remote: Remote, text: str) -> bool:
    if not (key := remote.key):
        return False
    starts = range(max(1, len(key) - _TELLING_CHARACTERS + 1))
    return any(key[start : start + _TELLING_CHARACTERS] in text for start in starts)
