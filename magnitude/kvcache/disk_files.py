"""A size-capped folder of checksummed files, written and read in the background.

A file is a CRC-32 of its name and content, then the content. It appears by a rename, and is never
synced: whatever a kill or a power cut leaves fails its checksum, and is deleted when read. Any file
may vanish at any time, so several models and processes can share the folder without locks.
"""

import os
import secrets
import stat
import threading
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from shutil import disk_usage

import numpy as np

from magnitude.kvcache.disk_folder import listing
from magnitude.kvcache.disk_threads import DiskThreads
from magnitude.utils.log import log, notice
from magnitude.utils.storage import replace_file
from magnitude.weights.formats import Bytes

READERS = 4
_WAIT_SECONDS = 0.01
_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 4096
_PARTIAL = ".partial"
_ABANDONED_SECONDS = 60
_TRIMMED_SHARE = 0.9
_RECOUNT_SHARE = 0.05
"""Others may be writing too, so the folder is measured again after this much of the cap."""
MIN_FREE_BYTES = 1 << 30
"""The disk is never filled beyond this."""
RETRY_SECONDS = 60
"""The pause after a failed write, since each attempt measures the folder and delays eviction."""


class FileStore:
    """A folder of files, for one thread. The least recently touched files go first."""

    def __init__(self, folder: Path, cap: int) -> None:
        self.cap = cap
        self.used = 0
        self._folder = folder
        self._room = 0
        """Bytes that may be written before the folder is measured again."""
        self._failed_at: float | None = None
        self._finished = threading.Event()
        self._writer = DiskThreads(1, self._finished)
        self._readers = DiskThreads(READERS, self._finished)
        self.uploader = DiskThreads(1, self._finished)
        """For what is to be done with the rows that were read, so that it holds up no reader."""
        self._change(partial(self._make_room, 0))

    @property
    def refusing(self) -> bool:
        """Whether writes are being dropped, because one has just failed."""
        return self._failed_at is not None and time.monotonic() < self._failed_at + RETRY_SECONDS

    def names(self, pattern: str) -> list[str]:
        """The names of the files, the newest first."""
        return [file.name for file in reversed(listing(self._folder, pattern))]

    def read(self, name: str) -> bytes | None:
        try:
            with open(self._folder / name, "rb") as file:
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        return data if self._intact(name, data, checksum) else None

    def present(self, names: Sequence[str]) -> Future[int]:
        """How many of the first of these files exist."""
        paths = map(os.path.join(self._folder, "").__add__, names)
        return self._readers.submit(lambda: len([*takewhile(os.path.exists, paths)]))

    def read_rows(self, names: Sequence[str], size: int) -> Future[Bytes]:
        """A row for each file, up to the first that does not hold so many bytes intact."""
        return self._readers.submit(partial(self._read_rows, names, size))

    def write(self, name: str, data: bytes, used_ns: int) -> None:
        self._change(partial(self._write, name, data, used_ns))

    def write_rows(
        self, used_ns: Mapping[str, int], rows: Bytes, fill: Callable[[], None]
    ) -> Future[None]:
        """Calls `fill`, and then writes each row to the next file, as last used at that time."""

        def write() -> None:
            fill()
            for (name, moment), row in zip(used_ns.items(), rows, strict=True):
                self._write(name, row.data, moment)

        return self._change(write)

    def touch(self, names: Sequence[str]) -> Future[dict[str, int]]:
        """Marks files as used, so that the first is the last to be evicted. It gives those that
        are missing, each with the time that would put it in its place."""
        return self._writer.submit(partial(self._touch, names))

    def delete(self, name: str) -> None:
        self._change(partial(self._delete, name))

    def wait(self) -> None:
        """Sleeps until some work has finished since the last call, or for a short while."""
        self._finished.wait(_WAIT_SECONDS)
        self._finished.clear()

    def flush(self) -> None:
        self._change(lambda: None).result()

    def close(self) -> None:
        self.uploader.close()
        self._readers.close()
        self._writer.close()

    def _change(self, work: Callable[[], object]) -> Future[None]:
        """Changes are made in order, and one that fails costs only a notice."""

        def attempt() -> None:
            try:
                work()
            except Exception as error:
                log.debug("writing a prefix failed", exc_info=True)
                self._complain(getattr(error, "strerror", None) or repr(error))

        return self._writer.submit(attempt)

    def _read_rows(self, names: Sequence[str], size: int) -> Bytes:
        """Each file takes one read. After a short one for its checksum, Linux reads far slower."""
        files, whole = np.empty((len(names), _CHECKSUM_BYTES + size), np.uint8), 0
        with suppress(OSError):
            for name, row in zip(names, files, strict=True):
                with open(self._folder / name, "rb") as file:
                    read = row.data[: file.readinto(row.data)]
                checksum, data = bytes(read[:_CHECKSUM_BYTES]), read[_CHECKSUM_BYTES:]
                if not self._intact(name, data, checksum) or len(data) < size:
                    break
                whole += 1
        return files[:whole, _CHECKSUM_BYTES:]

    def _intact(self, name: str, data: bytes | memoryview, checksum: bytes) -> bool:
        if not (intact := checksum == _checksum(name, data)):
            self._delete(name)
        return intact

    def _write(self, name: str, data: bytes | memoryview, used_ns: int) -> None:
        size = _on_disk(_CHECKSUM_BYTES + len(data))
        if self.refusing or (size > self._room and not self._make_room(size)):
            return
        scratch = self._folder / f"{secrets.token_hex(8)}{_PARTIAL}"
        try:
            with open(scratch, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.write(_checksum(name, data))
                file.write(data)
            with suppress(OSError):
                os.utime(scratch, ns=(used_ns, used_ns))
            replace_file(scratch, self._folder / name)
        except OSError:
            self._room = 0
            self._delete(scratch.name)
            raise
        self._room -= size
        self.used += size

    def _touch(self, names: Sequence[str]) -> dict[str, int]:
        missing = {}
        folder = os.path.join(self._folder, "")  # A `Path` for each would hold the GIL far longer.
        for name, moment in zip(names, count(time.time_ns(), -1000), strict=False):
            try:
                os.utime(folder + name, ns=(moment, moment))
            except OSError:  # Some file systems refuse to set times.
                if not os.path.exists(folder + name):
                    missing[name] = moment
        return missing

    def _delete(self, name: str) -> None:
        with suppress(OSError):
            (self._folder / name).unlink()

    def _make_room(self, size: int) -> bool:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Caches may be deleted.
        mode = self._folder.lstat().st_mode
        if stat.S_ISDIR(mode) and mode & 0o077:
            with suppress(OSError):  # Some file systems have no modes.
                self._folder.chmod(mode & 0o700)
        for modified, _, name in listing(self._folder, f"*{_PARTIAL}"):
            if time.time_ns() - modified > _ABANDONED_SECONDS * 10**9:
                self._delete(name)
        files = listing(self._folder)
        self.used = sum(_on_disk(file.size) for file in files)
        limit = min(self.cap, self.used + disk_usage(self._folder).free - MIN_FREE_BYTES)
        if size > max(limit, 0):
            self._complain("the disk is nearly full" if limit < self.cap else "its cap is too low")
            return False
        if self.used + size > limit:
            for file in files:
                if self.used + size <= limit * _TRIMMED_SHARE:
                    break
                self._delete(file.name)
                self.used -= _on_disk(file.size)
        self._room = max(size, min(limit - self.used, int(limit * _RECOUNT_SHARE)))
        return True

    def _complain(self, cause: str) -> None:
        if self._failed_at is None:
            notice(f"Some prefixes are not being saved in {self._folder}: {cause}.")
        self._failed_at = time.monotonic()


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES, "little")


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
