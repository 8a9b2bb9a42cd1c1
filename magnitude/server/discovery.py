"""The model list, in one shape that holds what the clients of every protocol look for."""

import time
from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from magnitude.server.delivery import json_response
from magnitude.server.state import ServerState
from magnitude.survey import Survey


def routes(state: ServerState) -> list[Route]:
    created = int(time.time())

    async def list_models(request: Request) -> Response:
        models = [
            _describe(s, created) for s in await state.attend(state.models(), request.receive)
        ]
        ids = [model["id"] for model in models] or [None]
        paging = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
        # Codex needs a `models` list of its own. An entry there would replace its instructions.
        return json_response({"object": "list", "data": models, **paging, "models": []})

    async def get_model(request: Request) -> Response:
        survey = await state.attend(state.find(request.path_params["id"]), request.receive)
        return json_response(_describe(survey, created))

    return [Route("/v1/models", list_models), Route("/v1/models/{id:path}", get_model)]


def _describe(survey: Survey, created: int) -> dict[str, Any]:
    return {
        "id": survey.name,
        "object": "model",
        "type": "model",
        "display_name": survey.name,
        "created": created,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "owned_by": "magnitude",
        # Agents size their history by one or another of these.
        "max_model_len": survey.context,
        "context_length": survey.context,
        "max_input_tokens": survey.context,
    }
