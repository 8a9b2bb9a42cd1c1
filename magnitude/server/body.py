"""Reads a request body into JSON that the rest of the server can trust."""

import asyncio
import json
import math
from contextlib import suppress
from typing import Any

from starlette.requests import Request
from starlette.types import Message, Receive

from magnitude.errors import RequestError
from magnitude.server.failures import HTTPError

MAX_BODY_BYTES = 8 * 2**20
MAX_NESTING = 64
_DISCARD_SECONDS = 5

_TOO_LARGE = f"the request body is larger than {MAX_BODY_BYTES >> 20} MiB"
_TOO_DEEP = f"the request body is nested more than {MAX_NESTING} levels deep"


class Incoming:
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


async def read_body(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPError(413, _TOO_LARGE)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPError(413, _TOO_LARGE)
    return bytes(body)


def parse_object(body: bytes) -> dict[str, Any]:
    """A JSON object whose strings are all valid Unicode and whose numbers are all finite."""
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
    _check(value, MAX_NESTING)
    return value


def _check(value: object, levels: int) -> None:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise RequestError("the request body holds an unpaired surrogate escape") from None
    elif isinstance(value, float) and not math.isfinite(value):
        raise RequestError("the request body holds a number that is NaN or infinite")
    elif isinstance(value, dict | list):
        if not levels:
            raise RequestError(_TOO_DEEP)
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check(item, levels - 1)
