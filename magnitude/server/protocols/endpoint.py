"""The paths that a request takes to a model, whatever its protocol."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from magnitude.chat.conversation import Conversation
from magnitude.server.generation.reply import Reply
from magnitude.server.http.body import read_json
from magnitude.server.models.served import ChatRequest, ServedModel, TextRequest
from magnitude.server.protocols.delivery import Delivery, json_response
from magnitude.server.state import ServerState

Adapter = Callable[[dict[str, Any]], tuple[ChatRequest | TextRequest, Reply]]
"""Reads a protocol's request body, and chooses the wording of its answer."""


class Generating:
    def __init__(self, state: ServerState, adapter: Adapter) -> None:
        self._state = state
        self._adapter = adapter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._state.admit():
            request, reply = await read_json(Request(scope, receive), self._adapter)
            await Delivery(self._state, request, reply)(scope, receive, send)


class Rendering:
    """Answers with something about a conversation's prompt, and generates nothing."""

    def __init__(
        self,
        state: ServerState,
        read: Callable[[dict[str, Any]], tuple[str | None, Conversation]],
        field: str,
        find: Callable[[ServedModel, Conversation], object],
    ) -> None:
        self._state = state
        self._read = read
        self._field = field
        self._find = find

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._state.admit():
            name, conversation = await read_json(Request(scope, receive), self._read)
            found = await self._state.attend(self._render(name, conversation), receive)
        await json_response({self._field: found})(scope, receive, send)

    async def _render(self, name: str | None, conversation: Conversation) -> object:
        state, loop = self._state, asyncio.get_running_loop()
        # A remote model's template is unknown, so its answer is the first local one's.
        async with state.lease(await state.find(None if state.remote(name) else name)) as served:
            return await loop.run_in_executor(state.counter, self._find, served, conversation)
