"""Tries a request to the hub again, after the failures that pass."""

import time
from collections.abc import Callable
from typing import TypeVar

from magnitude.utils.log import notice

T = TypeVar("T")

PAUSES = (1, 2, 4, 8)
"""The seconds before each new try, unless the hub asks for more."""
_LONGEST_PAUSE = 60
_STEP_SECONDS = 0.25
_BUSY = (408, 429, 500, 502, 503, 504)
# These are names, since the hub's client has changed its HTTP library between versions.
_DROPPED = {"ReadError", "WriteError", "RemoteProtocolError"}
_UNREACHABLE = {"ConnectError", "TimeoutException"}


def retrying(
    request: Callable[[], T], advance: Callable[[float], None] = lambda _: None, first: bool = False
) -> T:
    """A `first` request is not repeated if the hub is unreachable, so that being offline shows at
    once. `advance` is called during the pauses, so that a watcher can stop them."""
    for pause in PAUSES:
        try:
            return request()
        except Exception as error:
            kinds = {kind.__name__ for kind in type(error).__mro__}
            response = getattr(error, "response", None)
            if response is not None and response.status_code in _BUSY:
                asked = response.headers.get("retry-after", "")
                seconds = min(max(pause, int(asked) if asked.isdecimal() else 0), _LONGEST_PAUSE)
                problem = f"The hub answered HTTP {response.status_code}"
            elif kinds & _DROPPED or (kinds & _UNREACHABLE and not first):
                seconds, problem = pause, "The connection to the hub failed"
            else:
                raise
        notice(f"{problem}; trying again in {seconds} s.")
        for _ in range(round(seconds / _STEP_SECONDS)):
            advance(0)
            time.sleep(_STEP_SECONDS)
    return request()
