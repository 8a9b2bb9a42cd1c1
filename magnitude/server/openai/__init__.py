"""OpenAI's chat completions, completions and model list."""

from starlette.routing import Route

from magnitude.server.endpoint import generating
from magnitude.server.openai.chat import read_chat
from magnitude.server.openai.completions import read_completion
from magnitude.server.openai.errors import error_response
from magnitude.server.openai.models import model_routes
from magnitude.server.state import ServerState

__all__ = ["error_response", "routes"]


def routes(state: ServerState) -> list[Route]:
    return [
        Route("/v1/chat/completions", generating(state, read_chat), methods=["POST"]),
        Route("/v1/completions", generating(state, read_completion), methods=["POST"]),
        *model_routes(state),
    ]
