"""Keeps clients' connections from using up what the server needs."""

import asyncio
from collections.abc import Collection
from typing import Any

IDLE_SECONDS = 120
"""This is longer than clients keep a connection, or a request could race with its closing."""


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
