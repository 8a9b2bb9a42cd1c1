"""One log line a request. It never holds prompt text, output, query strings or headers."""

import logging
import time
from urllib.parse import quote

from attrs import define, field
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from magnitude.errors import CheckpointError, MagnitudeError, RequestError
from magnitude.report import log
from magnitude.server.generation import Generation

_KEY = "magnitude.record"


@define
class Record:
    started: float = field(factory=time.monotonic)
    status: int | None = None
    generation: Generation | None = None
    error: MagnitudeError | None = None

    def describe(self) -> str:
        now = time.monotonic()
        parts = [f"{self.status} in {now - self.started:.2f} s"]
        if generation := self.generation:
            generated, first = generation.generated_tokens, generation.first_token_time
            parts.append(f"{generation.prompt_tokens} prompt + {generated} generated tokens")
            if first is not None and generated:
                parts.append(f"first after {first - self.started:.2f} s")
                if generated > 1 and now > first:
                    parts.append(f"{(generated - 1) / (now - first):.1f} tok/s")
        # A refusal or a failing template can quote the request, so only the kind is logged.
        if isinstance(self.error, RequestError | CheckpointError):
            parts.append(type(self.error).__name__)
        elif self.error:
            parts.append(str(self.error))
        return ", ".join(parts)


def record_of(scope: Scope) -> Record:
    record: Record = scope[_KEY]
    return record


class AccessLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope[_KEY] = Record()

        async def send_noting_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_noting_status)
        finally:
            path = quote(scope["path"])[:100]
            level = logging.DEBUG if path == "/health" else logging.INFO
            log.log(level, "%s %s %s", scope["method"][:16], path, record.describe())
