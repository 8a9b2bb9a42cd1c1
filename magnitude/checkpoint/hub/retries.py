"""Tries a request to the hub again, after the failures that pass."""

import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from magnitude.utils.log import notice

T = TypeVar("T")

PAUSES = (1, 2, 4, 8)
"""The seconds before each new try, unless the hub asks for more."""
_LONGEST_PAUSE = 300
"""The hub counts requests in windows of five minutes."""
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
                seconds = min(max(pause, _asked_pause(response)), _LONGEST_PAUSE)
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


def _asked_pause(response: Any) -> int:
    """Every answer of the hub says when its window ends, which matters once nothing is left."""
    asked = re.fullmatch(r"(\d{1,9})", response.headers.get("retry-after", "")) or re.search(
        r"\br=0; ?t=(\d{1,9})", response.headers.get("ratelimit", "")
    )
    return int(asked[1]) if asked else 0
