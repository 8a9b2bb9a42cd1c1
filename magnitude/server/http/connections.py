"""Keeps clients' connections from using up what the server needs."""

import asyncio
import socket
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import Any

IDLE_SECONDS = 120
"""This is longer than clients keep a connection, or a request could race with its closing."""

_WANTED_DESCRIPTORS = 10_240
"""The most that macOS grants, though it calls its hard limit infinite."""
_SPARE_DESCRIPTORS = 64


class Listener(socket.socket):
    """Leaves some descriptors for files and child processes, however many clients connect. Python
    remembers some imports that fail for lack of one."""

    def __init__(self, family: int, kind: int, protocol: int) -> None:
        super().__init__(family, kind, protocol)
        limit = _raise_descriptor_limit()
        self._ceiling = limit - min(_SPARE_DESCRIPTORS, limit // 2)

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        if connection.fileno() >= self._ceiling:  # The system gives out the lowest free number.
            connection.close()
            raise ConnectionAbortedError
        return connection, address


def _raise_descriptor_limit() -> int:
    """Returns the limit. A Mac's usual 256 is too low for a full queue."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (sys.maxsize if n == resource.RLIM_INFINITY else n for n in limits)
    if soft < (wanted := min(hard, _WANTED_DESCRIPTORS)):
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, limits[1]))
            return wanted
    return soft


class StallWatch:
    """Drops the connections whose clients neither read their answer nor send a request. Uvicorn
    waits for ever for both, and an unread stream would keep its place among the open requests."""

    def __init__(self, connections: Collection[Any]) -> None:
        self._connections = connections
        self._seen: dict[object, tuple[object, int]] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(IDLE_SECONDS)
            self.look()

    def look(self) -> None:
        """Drops those that were waiting for their client at the last look, and have not moved."""
        before, self._seen = self._seen, {}
        for connection in list(self._connections):
            request, unsent = connection.cycle, connection.transport.get_write_buffer_size()
            if unsent or request is None or request.response_complete:
                self._seen[connection] = request, unsent
                if before.get(connection) == (request, unsent):
                    connection.transport.abort()
