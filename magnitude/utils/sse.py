"""Reads a stream of server-sent events."""

import re
from collections.abc import Iterator

from magnitude.errors import RequestError

MAX_EVENT_BYTES = 4 * 2**20
MAX_REPLY_CHARACTERS = 16 * 2**20
"""The most text that a reader should gather from the events of one reply."""
_LINE_END = re.compile(rb"\r\n|\r|\n")


class SSEDecoder:
    """Divides bytes into the data of server-sent events."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._after_return = False

    def feed(self, received: bytes) -> Iterator[bytes]:
        new = received.removeprefix(b"\n") if self._after_return else received
        self._after_return = received.endswith(b"\r") if received else self._after_return
        *ended, rest = _LINE_END.split(new)
        for end in ended:
            line, self._line = self._line + end, bytearray()
            name, _, value = line.partition(b":")
            if name == b"data":
                self._data += value + b"\n"
            elif not line and (data := bytes(self._data.strip())):
                self._data.clear()
                yield data
        self._line += rest
        if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
            raise RequestError(f"an event is larger than {MAX_EVENT_BYTES >> 20} MiB")
