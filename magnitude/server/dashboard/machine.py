"""The hardware and what fits on it. The first answers have to time this computer."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from attrs import asdict

from magnitude.server.dashboard.threads import Stopped, watched
from magnitude.server.models.pool import Progress
from magnitude.server.state import ServerState

Answer = dict[str, Any]
"""`provisional` in it means that a model was working, so nothing new was measured."""


class Machine:
    """Lives on the event loop."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._turn = asyncio.Lock()
        self.progress: Progress | None = None

    async def devices(self) -> Answer:
        from magnitude.estimates.hardware import list_devices

        options = (await self._state.wait_for_library()).options
        return await self._ask(lambda m: {"devices": [*map(asdict, list_devices(options, m))]})

    async def assessment(self, context: int | None, agents: int) -> Answer:
        from magnitude.estimates.models import assess

        library = await self._state.wait_for_library()
        return await self._ask(
            lambda measure: asdict(
                assess(library.options, context, agents, library.limits, measure)
            )
        )

    async def _ask(self, question: Callable[[bool], Answer]) -> Answer:
        await self._turn.acquire()
        # A page that leaves must not free the turn while its thread is still timing.
        answering = asyncio.create_task(self._answer(question))
        answering.add_done_callback(lambda _: self._turn.release())
        return await asyncio.shield(answering)

    async def _answer(self, question: Callable[[bool], Answer]) -> Answer:
        state, admitted = self._state, self._state.admitted

        def note(task: str, done: float, total: float) -> None:
            # Timing beside a model would slow it, and store figures that are too low.
            if state.busy or state.admitted != admitted:
                raise Stopped
            self.progress = Progress(task, done, total)

        try:
            if not state.busy and (answer := await watched(partial(question, True), note)):
                return {**answer, "provisional": False}
        finally:
            self.progress = None
        return {**await asyncio.to_thread(question, False), "provisional": True}
