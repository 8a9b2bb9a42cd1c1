"""A file on the hub, read in ranges, so that its header costs no more than its header."""

from collections.abc import Callable, Iterator

import numpy as np
from attrs import field, frozen

from magnitude.checkpoint.files import DataFile
from magnitude.errors import CheckpointError
from magnitude.weights.formats import Bytes

_FIRST_BYTES = 1 << 16
_TIMEOUT_SECONDS = 30
_PARTIAL_CONTENT = 206


@frozen
class HubFile(DataFile):
    """`path` is where the file would be, once downloaded."""

    fetch: Callable[[int, int], bytes] = field(repr=False)
    """(start, stop) -> those bytes."""
    _start: bytearray = field(factory=bytearray, init=False, repr=False, eq=False)

    def read(self, offset: int, count: int) -> Bytes:
        stop, held = offset + count, len(self._start)
        if stop > self.size:
            raise self.truncated(stop)
        if not count:
            return np.empty(0, np.uint8)
        if offset > held:
            return np.frombuffer(self.fetch(offset, stop), np.uint8)
        if stop > held:  # headers are read from the start, in many small steps
            self._start.extend(self.fetch(held, min(max(stop, _FIRST_BYTES), self.size)))
        return np.frombuffer(self._start[offset:stop], np.uint8)


def fetch_range(url: str, start: int, stop: int) -> bytes:
    return b"".join(stream_range(url, start, stop))


def stream_range(url: str, start: int, stop: int, whole: bool = False) -> Iterator[bytes]:
    from huggingface_hub import constants, get_session, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if not whole:
        headers["Range"] = f"bytes={start}-{stop - 1}"
    timeout = max(_TIMEOUT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    with get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=timeout
    ) as response:
        hf_raise_for_status(response)
        # Some mirrors ignore ranges and send the whole file, which is dropped part of the way in.
        skip = 0 if response.status_code == _PARTIAL_CONTENT else start
        wanted = stop - start
        for chunk in response.iter_bytes():
            if part := chunk[skip : skip + wanted]:
                yield part
            skip, wanted = max(skip - len(chunk), 0), wanted - len(part)
            if not wanted:
                return
    raise CheckpointError(f"{url} is shorter than the hub says. Try again later.")
