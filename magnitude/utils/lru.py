"""Remembers the work done on an agent's history, which every later turn sends again."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")
MAX_BYTES = 32_000_000


class SizedLru(Generic[T]):
    """An LRU cache that is limited in bytes. Safe to share between threads."""

    def __init__(self) -> None:
        self.size = 0
        self._entries: OrderedDict[Hashable, tuple[Hashable, T, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if not (entry := self._entries.get(key)):
                return None
            self._entries.move_to_end(entry[0])  # The stored key need not be compared again.
            return entry[1]

    def put(self, key: Hashable, value: T, size: int) -> None:
        entry = key, value, size
        with self._lock:
            if size <= MAX_BYTES and self._entries.setdefault(key, entry) is entry:
                self.size += size
            while self.size > MAX_BYTES:
                self.size -= self._entries.popitem(last=False)[1][2]
