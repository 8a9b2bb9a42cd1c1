"""The path that every generating route takes, whatever its protocol."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response

from magnitude.server.body import parse_object, read_body
from magnitude.server.delivery import Delivery, Reply
from magnitude.server.fields import Fields
from magnitude.server.service import ChatRequest, ServedModel, TextRequest, Work
from magnitude.server.state import ServerState

Adapter = Callable[[Fields, ServedModel], tuple[ChatRequest | TextRequest, Reply]]
"""Reads a protocol's request body, and chooses the wording of its answer."""


def generating(state: ServerState, adapter: Adapter) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(http: Request) -> Response:
        body = await read_body(http)
        served = await state.served()

        def prepare() -> tuple[Work, Reply]:
            request, reply = adapter(Fields(parse_object(body)), served)
            return served.prepare(request), reply

        work, reply = await state.off_loop(prepare)
        # Submitting checks the work, so a refusal still gets its own status rather than a 200.
        return Delivery(state.start(served, work, streamed=reply.streamed), reply)

    return endpoint
