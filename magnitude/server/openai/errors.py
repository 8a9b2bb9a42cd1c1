"""OpenAI's error shape."""

from typing import Any

from starlette.responses import Response

from magnitude.errors import ContextOverflowError, MagnitudeError, RequestError
from magnitude.server.delivery import to_json
from magnitude.server.failures import status_of

_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def error_body(error: MagnitudeError) -> dict[str, Any]:
    status = status_of(error)
    code = "invalid_api_key" if status == 401 else None
    return {
        "error": {
            "message": str(error),
            "type": "server_error" if status >= 500 else "invalid_request_error",
            "param": error.param if isinstance(error, RequestError) else None,
            "code": "context_length_exceeded" if isinstance(error, ContextOverflowError) else code,
        }
    }


def error_response(error: MagnitudeError) -> Response:
    status = status_of(error)
    return Response(to_json(error_body(error)), status, _HEADERS.get(status), "application/json")
