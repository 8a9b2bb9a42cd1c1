"""OpenAI's Responses, with nothing stored between requests."""

from starlette.routing import Route

from magnitude.server.protocols.endpoint import Generating
from magnitude.server.protocols.responses.request import read_response
from magnitude.server.state import ServerState

__all__ = ["routes"]


def routes(state: ServerState) -> list[Route]:
    return [Route("/v1/responses", Generating(state, read_response), methods=["POST"])]
