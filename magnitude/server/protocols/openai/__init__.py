"""OpenAI's chat completions and completions."""

from starlette.routing import Route

from magnitude.server.models.served import ServedModel
from magnitude.server.protocols.endpoint import Generating, Rendering
from magnitude.server.protocols.openai.chat import read_chat, read_template
from magnitude.server.protocols.openai.completions import read_completion
from magnitude.server.protocols.openai.errors import error_body
from magnitude.server.state import ServerState

__all__ = ["error_body", "routes"]


def routes(state: ServerState) -> list[Route]:
    applying = Rendering(state, read_template, "prompt", ServedModel.render)
    return [
        Route("/apply-template", applying, methods=["POST"]),
        Route("/v1/chat/completions", Generating(state, read_chat), methods=["POST"]),
        Route("/v1/completions", Generating(state, read_completion), methods=["POST"]),
    ]
