"""GET and PUT /throttle"""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from magnitude.engine.throttle import Throttle
from magnitude.errors import OptionError, RequestError
from magnitude.server.http.body import read_json
from magnitude.server.protocols.delivery import json_response


def routes(throttle: Throttle) -> list[Route]:
    async def respond(request: Request) -> Response:
        if request.method == "PUT":
            body = await read_json(request, dict)
            try:
                throttle.set_level(body.get("level"))
            except OptionError as error:
                raise RequestError(str(error), "level") from None
        return json_response(throttle.describe())

    return [Route("/throttle", respond, methods=["GET", "PUT"])]
