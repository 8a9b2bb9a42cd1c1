"""The one place from which a conversation leaves this computer."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache

import httpx

from magnitude.errors import MagnitudeError
from magnitude.server.controls.remotes import Remote
from magnitude.server.generation.reply import Output, Tally, to_json
from magnitude.server.http.body import parse_object
from magnitude.server.models.served import ChatRequest
from magnitude.server.remote.checking import checked, promised
from magnitude.server.remote.chunks import Chunk, Chunks, Events
from magnitude.server.remote.refusals import failure, refusal
from magnitude.server.remote.request import request_body
from magnitude.utils.validation import parse

CONNECT_SECONDS = 10
SILENCE_SECONDS = 600
_MAX_REFUSAL_BYTES = 2**16


@asynccontextmanager
async def asking(
    remote: Remote, request: ChatRequest, tally: Tally
) -> AsyncIterator[AsyncIterator[tuple[int, Output]]]:
    """Entered once the remote server has taken the request. Leaving hangs up on it."""
    body = await asyncio.to_thread(lambda: to_json(request_body(remote, request)).encode())
    promise = await promised(request.conversation)
    # Uncompressed, so that limits on what is received also limit memory.
    headers = {"content-type": "application/json", "accept-encoding": "identity"}
    if remote.key:
        headers["authorization"] = f"Bearer {remote.key}"
    timeout = httpx.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS)
    certificates = await asyncio.to_thread(_certificates)
    tally.submitted_time = time.monotonic()
    url = f"{remote.url}/chat/completions"
    try:
        # The key goes to the operator's address alone: through no proxy, and after no redirect.
        async with (
            httpx.AsyncClient(verify=certificates, trust_env=False, timeout=timeout) as client,
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            if response.status_code != 200:
                raise refusal(remote, response.status_code, await _start_of(response))
            choices = request.decoding.choices
            yield checked(_outputs(remote, response, Chunks(choices, tally)), promise, choices)
    except (httpx.HTTPError, ssl.SSLError) as error:  # After the handshake, httpx wraps none.
        raise failure(remote, _trouble(error)) from None


async def _outputs(
    remote: Remote, response: httpx.Response, chunks: Chunks
) -> AsyncIterator[tuple[int, Output]]:
    async for data in _events(remote, response):
        if data == b"[DONE]":
            break
        try:
            outputs = _read(chunks, data)
        except MagnitudeError as error:
            raise failure(remote, f"sent a malformed answer: {_as_answer(error)}") from None
        if outputs is None:
            raise refusal(remote, 200, data)
        for output in outputs:
            yield output
    if not chunks.finished:
        raise failure(remote, "did not stream a whole answer")


async def _events(remote: Remote, response: httpx.Response) -> AsyncIterator[bytes]:
    events = Events()
    async for received in response.aiter_raw():
        try:
            found = list(events.feed(received))
        except MagnitudeError as error:
            raise failure(remote, f"sent a malformed answer: {error}") from None
        for data in found:
            yield data


def _read(chunks: Chunks, data: bytes) -> list[tuple[int, Output]] | None:
    """The outputs in one event, or None if it tells of a failure."""
    if (event := parse_object(data)).get("error"):
        return None
    chunk = parse(Chunk, event)
    failed = any(choice.finish_reason == "error" for choice in chunk.choices)
    return None if failed else list(chunks.read(chunk))


def _as_answer(error: MagnitudeError) -> str:
    """These messages name fields and places, never values."""
    return str(error).replace("the request body", "an event")


async def _start_of(response: httpx.Response) -> bytes:
    body = b""
    async for received in response.aiter_raw():
        if len(body := body + received) > _MAX_REFUSAL_BYTES:
            break
    return body


def _trouble(error: Exception) -> str:
    """Not the error's own message, which may quote what was sent or received."""
    if isinstance(error, httpx.ConnectTimeout):
        return f"cannot be reached: no connection in {CONNECT_SECONDS} s"
    if isinstance(error, httpx.TimeoutException):
        return f"was silent for {SILENCE_SECONDS} s"
    if isinstance(error, httpx.ConnectError):
        return f"cannot be reached: {error}"  # Nothing has been sent yet.
    return f"broke off its answer ({type(error).__name__})"


@cache
def _certificates() -> ssl.SSLContext:
    """Those of `certifi`, unless `SSL_CERT_FILE` or `SSL_CERT_DIR` names others."""
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise MagnitudeError(f"cannot read certificates; check SSL_CERT_FILE: {error}") from None
