"""Anthropic's Messages."""

from starlette.datastructures import Headers
from starlette.routing import Route

from magnitude.server.models.served import ServedModel
from magnitude.server.protocols.anthropic.reply import error_body
from magnitude.server.protocols.anthropic.request import read_count, read_message
from magnitude.server.protocols.endpoint import Generating, Rendering
from magnitude.server.state import ServerState

__all__ = ["error_body", "is_spoken", "routes"]

_PATH = "/v1/messages"


def routes(state: ServerState) -> list[Route]:
    counting = Rendering(state, read_count, "input_tokens", ServedModel.count)
    return [
        Route(_PATH, Generating(state, read_message), methods=["POST"]),
        Route(f"{_PATH}/count_tokens", counting, methods=["POST"]),
    ]


def is_spoken(path: str, headers: Headers) -> bool:
    return path.startswith(_PATH) or "anthropic-version" in headers
