"""What the disk knows of a prefix instead of its tokens.

A hash covers all tokens from the start, and is stored only for the end of each page and for a few
marks, such as the end of a message. One for every token would allow exact cuts, but would also
let a reader recover the text one guess at a time. Nor is a hash chained to the one before it, so
even a page of one token cannot be guessed without all the text that precedes it.
"""

import hashlib
import secrets
import struct
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Self

import numpy as np
from attrs import frozen

from magnitude.errors import MagnitudeError
from magnitude.graph.state import PAGE_ENTRIES
from magnitude.kvcache.radix_tree import Keys, common_length
from magnitude.utils import storage
from magnitude.utils.log import notice

SALT_FILE = "prefixes.salt"
RECENT_SEQUENCES = 16
_SALT_BYTES = 32
_HASH_BYTES = 16
_WORDS = _HASH_BYTES // np.dtype(np.int32).itemsize
_POINT = struct.Struct(f"<I{_HASH_BYTES}s")


def salt() -> bytes:
    """A secret kept outside the folder, so that the folder's hashes alone confirm no guess."""
    path = storage.home() / SALT_FILE
    with suppress(OSError):
        if len(stored := path.read_bytes()) == _SALT_BYTES:
            return stored
    fresh = secrets.token_bytes(_SALT_BYTES)
    try:
        storage.cache_folder("")
        with storage.replacing(path) as scratch:
            scratch.touch(mode=0o600)
            scratch.write_bytes(fresh)
    except MagnitudeError as error:
        notice(f"Saved prefixes will not survive a restart: {error}")
    return fresh


class Hasher:
    """Goes on from a recent sequence's hashes, so that a next turn costs only what is new."""

    def __init__(self, key: bytes) -> None:
        self._empty = hashlib.blake2b(key=key, digest_size=_HASH_BYTES)
        self._recent: deque[BlockHashes] = deque(maxlen=RECENT_SEQUENCES)

    def hashes(self, keys: Keys) -> "BlockHashes":
        alike = ((common_length(keys, each.keys) // PAGE_ENTRIES, each) for each in self._recent)
        shared, best = max(alike, key=lambda each: each[0], default=(0, None))
        after, pages = [self._empty], b""
        if best and shared:
            after, pages = best.after_pages[: 1 + shared], best.pages[: shared * _HASH_BYTES]
            if 2 * shared >= len(best.after_pages):  # It is the same conversation.
                self._recent.remove(best)
        for end in range((shared + 1) * PAGE_ENTRIES, len(keys) + 1, PAGE_ENTRIES):
            after.append(after[-1].copy())
            after[-1].update(keys[end - PAGE_ENTRIES : end].tobytes())
        pages += b"".join(each.digest() for each in after[1 + shared :])
        self._recent.append(BlockHashes(keys, after, pages))
        return self._recent[-1]


class BlockHashes:
    """The hashes of the starts of one sequence."""

    def __init__(self, keys: Keys, after_pages: "list[hashlib.blake2b]", pages: bytes) -> None:
        self.keys = keys
        self.after_pages = after_pages
        """The hash function's state at the start, and after each whole page."""
        self.pages = pages
        self.path: Keys = np.frombuffer(self.pages, np.int32)
        """The whole pages' hashes, as a `RadixTree` takes them."""

    def at(self, length: int) -> bytes | None:
        if length > len(self.keys):
            return None
        running = self.after_pages[length // PAGE_ENTRIES].copy()
        running.update(self.keys[length - length % PAGE_ENTRIES : length].tobytes())
        return running.digest()

    def record(self, marks: Iterable[int]) -> "SavedPrefix":
        end = len(self.keys)
        within_pages = sorted(at for at in {*marks, end} if at % PAGE_ENTRIES)
        return SavedPrefix(end, self.pages, {at: h for at in within_pages if (h := self.at(at))})


@frozen(eq=False)
class SavedPrefix:
    """What the disk knows of a saved prefix: its length, and hashes of its starts."""

    length: int
    pages: bytes
    """The hash at the end of each whole page."""
    marks: Mapping[int, bytes]
    """The hashes at lengths within pages, the prefix's own among them."""

    @classmethod
    def decode(cls, data: bytes) -> Self:
        points = dict(_POINT.iter_unpack(data))
        pages = b"".join(value for at, value in points.items() if not at % PAGE_ENTRIES)
        return cls(max(points), pages, {at: h for at, h in points.items() if at % PAGE_ENTRIES})

    def encode(self) -> bytes:
        points = np.empty(self.length // PAGE_ENTRIES, f"<u4, V{_HASH_BYTES}")
        points["f0"] = np.arange(1, len(points) + 1) * PAGE_ENTRIES
        points["f1"] = np.frombuffer(self.pages, f"V{_HASH_BYTES}")
        return points.tobytes() + b"".join(_POINT.pack(*mark) for mark in self.marks.items())

    def page_digests(self) -> list[str]:
        return self.pages.hex(" ", _HASH_BYTES).split()

    @property
    def path(self) -> Keys:
        """Its place in a `RadixTree`."""
        return np.frombuffer(self.pages + self.marks.get(self.length, b""), np.int32)

    def at(self, length: int) -> bytes:
        if length % PAGE_ENTRIES:
            return self.marks[length]
        end = length // PAGE_ENTRIES * _HASH_BYTES
        return self.pages[end - _HASH_BYTES : end]

    def common_length(self, hashes: BlockHashes, shared: int) -> int:
        """How many tokens are known to agree, given `shared` words of the two paths."""
        whole = page_start(shared)
        near = (at for at in self.marks if whole < at < whole + PAGE_ENTRIES)
        return max((at for at in near if self.marks[at] == hashes.at(at)), default=whole)


def page_start(words: int) -> int:
    """The tokens that this many words of a path stand for."""
    return words // _WORDS * PAGE_ENTRIES
