"""The paths that a request takes to a model, whatever its protocol."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from magnitude.chat.conversation import Conversation
from magnitude.server.generation.reply import Reply
from magnitude.server.http.body import parse_object, read_body
from magnitude.server.models.served import ChatRequest, ServedModel, TextRequest
from magnitude.server.params.fields import Fields
from magnitude.server.protocols.delivery import Delivery, json_response
from magnitude.server.state import ServerState

T = TypeVar("T")

Adapter = Callable[[Fields], tuple[ChatRequest | TextRequest, Reply]]
"""Reads a protocol's request body, and chooses the wording of its answer."""


class Generating:
    def __init__(self, state: ServerState, adapter: Adapter) -> None:
        self._state = state
        self._adapter = adapter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._state.admit():
            request, reply = await _read(Request(scope, receive), self._adapter)
            await Delivery(self._state, request, reply)(scope, receive, send)


class Rendering:
    """Answers with something about a conversation's prompt, and generates nothing."""

    def __init__(
        self,
        state: ServerState,
        read: Callable[[Fields], Conversation],
        field: str,
        find: Callable[[ServedModel, Conversation], object],
    ) -> None:
        self._state = state
        self._read = read
        self._field = field
        self._find = find

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._state.admit():
            name, conversation = await _read(
                Request(scope, receive), lambda body: (body.text("model"), self._read(body))
            )
            found = await self._state.attend(self._render(name, conversation), receive)
        await json_response({self._field: found})(scope, receive, send)

    async def _render(self, name: str | None, conversation: Conversation) -> object:
        state, loop = self._state, asyncio.get_running_loop()
        # A remote model's template is unknown, so its answer is the first local one's.
        async with state.lease(await state.find(None if state.remote(name) else name)) as served:
            return await loop.run_in_executor(state.counter, self._find, served, conversation)


class Counting(Rendering):
    def __init__(self, state: ServerState, read: Callable[[Fields], Conversation]) -> None:
        super().__init__(state, read, "input_tokens", ServedModel.count)


async def _read(http: Request, adapter: Callable[[Fields], T]) -> T:
    body = await read_body(http)
    return await asyncio.to_thread(lambda: adapter(Fields(parse_object(body))))
