"""The model list. The one loaded model answers to any id."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from magnitude.server.delivery import to_json
from magnitude.server.service import ServedModel
from magnitude.server.state import ServerState


def model_routes(state: ServerState) -> list[Route]:
    async def list_models(request: Request) -> Response:
        listing = {"object": "list", "data": [_describe(await state.served())]}
        return Response(to_json(listing), media_type="application/json")

    async def get_model(request: Request) -> Response:
        return Response(to_json(_describe(await state.served())), media_type="application/json")

    return [Route("/v1/models", list_models), Route("/v1/models/{id:path}", get_model)]


def _describe(served: ServedModel) -> dict[str, Any]:
    return {
        "id": served.model.name,
        "object": "model",
        "created": served.created,
        "owned_by": "magnitude",
        # Agents size their history by one or the other of these.
        "max_model_len": served.model.context,
        "context_length": served.model.context,
    }
