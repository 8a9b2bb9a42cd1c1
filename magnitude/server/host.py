"""Runs the app under uvicorn on a thread, which leaves signals and loading to the main one."""

import asyncio
import threading
from typing import Self

import uvicorn

from magnitude.engine.runner import Runner
from magnitude.errors import MagnitudeError
from magnitude.server.access_log import AccessLog
from magnitude.server.app import App
from magnitude.server.guard import Guard
from magnitude.server.listener import listen
from magnitude.server.service import ServedModel
from magnitude.server.state import ServerState

_GRACE_SECONDS = 1.0


class Server:
    """Listens from construction until `close`. Requests wait for `serve` to supply the model."""

    def __init__(self, host: str, port: int, api_key: str | None = None) -> None:
        guard = Guard(api_key)
        self._listener = listen(host, port, has_key=api_key is not None)
        address, port = self._listener.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        self._state = ServerState()
        config = uvicorn.Config(
            AccessLog(App(self._state, guard)),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            # Longer than clients keep a connection, or a request can race with its closing.
            timeout_keep_alive=120,
        )
        self._uvicorn = uvicorn.Server(config)
        self._loop = asyncio.new_event_loop()
        self._ended = threading.Event()
        threading.Thread(target=self._run, name="magnitude-http", daemon=True).start()

    def serve(self, runner: Runner) -> None:
        self._loop.call_soon_threadsafe(self._state.serve, ServedModel(runner))

    def wait(self) -> None:
        """Blocks until a signal handler raises."""
        # Windows runs signal handlers only between waits.
        while not self._ended.wait(1):
            pass
        raise MagnitudeError("the HTTP server stopped unexpectedly")

    def close(self) -> None:
        """Tells open requests that the server is stopping, and waits for them to end."""
        if not self._ended.is_set():
            self._loop.call_soon_threadsafe(self._stop)
            self._ended.wait()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._uvicorn.serve([self._listener]))
        finally:
            self._listener.close()
            self._ended.set()

    def _stop(self) -> None:
        self._state.stop()
        self._uvicorn.should_exit = True
        self._loop.call_later(_GRACE_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        """A client that has stopped reading or writing must not hold up the exit."""
        for connection in list(self._uvicorn.server_state.connections):
            connection.transport.abort()
