"""Reads a request body into JSON, within limits. The models in `protocols/` then validate it."""

import asyncio
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive

from magnitude.errors import RequestError
from magnitude.server.http.errors import HTTPError

T = TypeVar("T")

MAX_BODY_BYTES = 32 * 2**20
"""This is large because histories carry screenshots, which are dropped only on arrival."""
MAX_SEPARATORS = 2**21
"""The most commas and opening brackets in a body: each can cost the parser a hundred bytes."""
UPLOAD_SECONDS = 120
MAX_NESTING = 64
_DISCARD_SECONDS = 5

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
"""Writes only ASCII, since some clients split event streams at Unicode line separators."""


_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_LARGE = f"the request body is larger than {MAX_BODY_BYTES >> 20} MiB"
_TOO_DEEP = f"the request body is nested more than {MAX_NESTING} levels deep"


class BodyReceiver:
    """A request's `receive`, which knows whether the whole body has come."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._complete = False

    async def __call__(self) -> Message:
        message = await self._receive()
        self._complete = not message.get("more_body")
        return message

    async def discard(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while not self._complete:
                    await self()


async def read_json(request: Request, read: Callable[[dict[str, Any]], T]) -> T:
    """Receives the body, then parses it and applies `read`, both off the event loop."""
    body = await _receive(request)
    return await asyncio.to_thread(lambda: read(parse_object(body)))


async def _receive(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPError(413, _TOO_LARGE)
    if request.headers.get("content-encoding", "").lower() not in ("", "identity"):
        raise HTTPError(415, "the request body must not be compressed")
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPError(413, _TOO_LARGE)
    except TimeoutError:
        raise HTTPError(408, f"the request body took over {UPLOAD_SECONDS} s to arrive") from None
    return bytes(body)


def parse_object(body: bytes) -> dict[str, Any]:
    """A JSON object whose strings are all valid Unicode and whose numbers are all finite."""
    if sum(map(body.count, b",[{")) > MAX_SEPARATORS:
        raise HTTPError(413, f"the request body has over {MAX_SEPARATORS} commas and brackets")
    try:
        value = json.loads(body.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise RequestError("the request body is not valid UTF-8") from None
    except json.JSONDecodeError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    except ValueError:
        raise RequestError("the request body holds a number with too many digits") from None
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    if not isinstance(value, dict):
        raise RequestError("the request body must be a JSON object")
    checked: dict[str, Any] = _checked(value, MAX_NESTING)
    return checked


def _checked(value: Any, levels: int) -> Any:
    if isinstance(value, str):
        # An agent that cuts an emoji in half replays it for ever, so refusing would stop it.
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, float) and not math.isfinite(value):
        raise RequestError("the request body holds a number that is NaN or infinite")
    if not isinstance(value, dict | list):
        return value
    if not levels:
        raise RequestError(_TOO_DEEP)
    if isinstance(value, list):
        return [_checked(item, levels - 1) for item in value]
    return {
        key if key.isascii() else _checked(key, 0): _checked(item, levels - 1)
        for key, item in value.items()
    }


def json_response(value: object) -> Response:
    return Response(to_json(value), media_type="application/json")
