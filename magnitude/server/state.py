"""Where the server is in its life: loading, serving or stopping. Lives on the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from magnitude.server.failures import HTTPError
from magnitude.server.generation import Generation
from magnitude.server.service import ServedModel, Work

T = TypeVar("T")

_STOPPING = "the server is shutting down"


class ServerState:
    def __init__(self) -> None:
        self._served: ServedModel | None = None
        self._stopping = False
        self._settled = asyncio.Event()
        self._generations: set[Generation] = set()
        # Two, so that one huge prompt holds nobody up and many cannot exhaust memory.
        self._workers = ThreadPoolExecutor(2, thread_name_prefix="magnitude-prepare")

    @property
    def health(self) -> str:
        if self._stopping:
            return "stopping"
        if self._served is None:
            return "loading"
        return "ok" if self._served.runner.alive else "failed"

    def serve(self, served: ServedModel) -> None:
        self._served = served
        self._settled.set()

    def stop(self) -> None:
        self._stopping = True
        self._settled.set()
        self._workers.shutdown(wait=False)
        for generation in self._generations:
            generation.fail(HTTPError(503, _STOPPING))

    async def served(self) -> ServedModel:
        """Waits while the model loads."""
        await self._settled.wait()
        if self._stopping or self._served is None:
            raise HTTPError(503, _STOPPING)
        return self._served

    async def off_loop(self, function: Callable[[], T]) -> T:
        self._refuse_if_stopping()
        return await asyncio.get_running_loop().run_in_executor(self._workers, function)

    def start(self, served: ServedModel, work: Work, *, streamed: bool) -> Generation:
        """The caller must close the generation."""
        self._refuse_if_stopping()
        generation = Generation(served.runner, work, streamed, self._generations.discard)
        self._generations.add(generation)
        return generation

    def _refuse_if_stopping(self) -> None:
        if self._stopping:
            raise HTTPError(503, _STOPPING)
