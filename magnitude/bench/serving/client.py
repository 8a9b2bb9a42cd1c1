"""One streamed chat completion, timed as its client sees it."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import httpx
from attrs import define

from magnitude.bench.serving.servers import BenchServer
from magnitude.errors import MagnitudeError
from magnitude.utils.sse import MAX_REPLY_CHARACTERS, SSEDecoder

Messages = Sequence[Mapping[str, str]]
_TIMEOUT = httpx.Timeout(3600, connect=10)
"""A slow server may say nothing for all of a long prompt."""
_TEXTS = ("content", "reasoning_content", "reasoning")
_SHOWN = 300


@define
class TimedReply:
    first_token_seconds: float | None = None
    seconds: float = 0.0
    text: str = ""
    """All of the reply's text, reasoning included."""
    answer: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    fingerprint: str | None = None


class Client:
    def __init__(self, server: BenchServer) -> None:
        self.server, key = server, server.remote.key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # A proxy's delay would count against the server.
        self._http = httpx.Client(headers=headers, timeout=_TIMEOUT, trust_env=False)
        self.close = self._http.close

    def chat(
        self, messages: Messages, temperature: float, max_tokens: int, seed: int
    ) -> TimedReply:
        body = {"model": self.server.remote.model, "messages": messages, "max_tokens": max_tokens}
        body |= {"temperature": temperature, "top_p": 1, "seed": seed}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        reply, started = TimedReply(), time.perf_counter()
        try:
            for chunk in self._chunks(body):
                if self._read(chunk, reply) and reply.first_token_seconds is None:
                    reply.first_token_seconds = time.perf_counter() - started
        except httpx.HTTPError as error:
            raise self._failure(f"cannot be reached, or broke off: {error}") from error
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            raise self._failure("did not answer with a stream of chat completions") from error
        reply.seconds = time.perf_counter() - started
        if not reply.prompt_tokens:
            raise self._failure("does not report usage in its streams, so tokens cannot be counted")
        return reply

    def version(self) -> str | None:
        """The server's version, from where vLLM and Ollama tell it."""
        root = self.server.remote.url.removesuffix("/v1")
        for path in ("version", "api/version"):
            with suppress(httpx.HTTPError, ValueError, TypeError, LookupError):
                return str(self._http.get(f"{root}/{path}", timeout=5).json()["version"])[:80]
        return None

    def _chunks(self, body: Mapping[str, Any]) -> Iterator[Any]:
        url, events = f"{self.server.remote.url}/chat/completions", SSEDecoder()
        with self._http.stream("POST", url, json=body) as response:
            if response.status_code != 200:
                said = next(response.iter_bytes(4096), b"").decode(errors="replace")
                raise self._failure(f"answered {response.status_code}: {said}")
            for received in response.iter_bytes():
                yield from (json.loads(data) for data in events.feed(received) if data != b"[DONE]")

    def _read(self, chunk: Any, reply: TimedReply) -> bool:
        """Whether it had text."""
        if chunk.get("error"):
            raise self._failure(f"failed: {chunk['error']}")
        if usage := chunk.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            reply.prompt_tokens, reply.output_tokens, reply.cached_tokens = (
                range(2**40)[count]
                for count in (usage["prompt_tokens"], usage["completion_tokens"], cached)
            )
        if fingerprint := chunk.get("system_fingerprint"):
            reply.fingerprint = str(fingerprint)[:80]
        delta = (chunk.get("choices") or [{}])[0].get("delta") or {}
        text = next(filter(None, map(delta.get, _TEXTS)), "")
        reply.text += text
        reply.answer += delta.get("content") or ""
        if len(reply.text) > MAX_REPLY_CHARACTERS:
            raise self._failure("ignored max_tokens")
        return bool(text)

    def _failure(self, what: str) -> MagnitudeError:
        if key := self.server.remote.key:
            what = what.replace(key, "...")
        return MagnitudeError(f"{self.server.label} {what[:_SHOWN]}")
