"""Sends a generation to its client, streamed or whole, in the words of any protocol's `Reply`."""

import asyncio
import json
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from magnitude.engine.request import Delta
from magnitude.errors import MagnitudeError
from magnitude.server.access_log import record_of
from magnitude.server.failures import HTTPError
from magnitude.server.generation import Generation

HEARTBEAT_SECONDS = 5.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
"""ASCII only: some clients split event streams at Unicode line separators."""


class Reply(Protocol):
    """A protocol's wording of one answer. All but `whole` return server-sent events."""

    streamed: bool

    def opening(self) -> str: ...
    def delta(self, choice: int, delta: Delta) -> str: ...
    def heartbeat(self, choice: int) -> str: ...
    def closing(self, prompt_tokens: int, generated_tokens: int) -> str: ...
    def failure(self, error: MagnitudeError) -> str: ...
    def whole(self, choices: Sequence[Delta], prompt_tokens: int) -> dict[str, Any]: ...


class Delivery(Response):
    """Closes the generation however the response ends."""

    def __init__(self, generation: Generation, reply: Reply) -> None:
        super().__init__()
        self._generation = generation
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        record.generation = self._generation
        watcher = asyncio.create_task(self._watch_for_disconnect(receive))
        try:
            if self._reply.streamed:
                record.error = await self._stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.close()

    async def _watch_for_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.fail(HTTPError(499, "the client disconnected"))

    async def _whole(self) -> Response:
        generation = self._generation
        choices: list[list[Delta]] = [[] for _ in generation.unfinished]
        while generation.unfinished:
            await generation.wait()
            for choice, delta in generation.take():
                choices[choice].append(delta)

        def write() -> str:
            return to_json(self._reply.whole([*map(_join, choices)], generation.prompt_tokens))

        # With log-probabilities this can be megabytes of work.
        return Response(await asyncio.to_thread(write), media_type="application/json")

    async def _stream(self, send: Send) -> MagnitudeError | None:
        """Returns the error that cut the stream short."""
        generation, reply = self._generation, self._reply
        silent = True

        async def write(events: Iterable[str], more: bool = True) -> None:
            nonlocal silent
            silent = False
            body = "".join(events).encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def beat() -> None:
            nonlocal silent
            while True:
                silent = True
                await asyncio.sleep(HEARTBEAT_SECONDS)
                if silent and generation.unfinished:
                    await write([reply.heartbeat(min(generation.unfinished))])

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write([reply.opening()])
        clock = asyncio.create_task(beat())
        events: list[str] = []
        failure = None
        try:
            while generation.unfinished:
                await generation.wait()
                for choice, delta in generation.take():
                    events.append(reply.delta(choice, delta))
                if any(events):
                    await write(events)
                events.clear()
            events.append(reply.closing(generation.prompt_tokens, generation.generated_tokens))
        except MagnitudeError as error:
            failure = error
            events.append(reply.failure(error))
        finally:
            clock.cancel()
        await write(events, more=False)
        return failure


def _join(deltas: Sequence[Delta]) -> Delta:
    return Delta(
        tokens=[token for delta in deltas for token in delta.tokens],
        text="".join(delta.text for delta in deltas),
        logprobs=[logprob for delta in deltas for logprob in delta.logprobs],
        finish_reason=deltas[-1].finish_reason,
    )
