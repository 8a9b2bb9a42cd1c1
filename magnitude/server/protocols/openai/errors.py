"""OpenAI's error shape."""

from typing import Any

from magnitude.errors import MagnitudeError, RequestError
from magnitude.server.http.errors import code_of, status_of


def error_body(error: MagnitudeError) -> dict[str, Any]:
    return {
        "error": {
            "message": str(error),
            "type": "server_error" if status_of(error) >= 500 else "invalid_request_error",
            "param": error.param if isinstance(error, RequestError) else None,
            "code": code_of(error),
        }
    }
