"""One log line a request. It never holds prompt text, output, query strings or headers."""

import logging
import time
from collections.abc import Callable, Iterator
from urllib.parse import quote

from attrs import define, field
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from magnitude.errors import (
    CheckpointError,
    ContextOverflowError,
    MagnitudeError,
    RequestError,
    UnsupportedError,
)
from magnitude.server.generation.reply import Tally
from magnitude.server.http.errors import status_of
from magnitude.server.http.guard import PAGE_API, PAGE_FILES
from magnitude.utils.log import log

_KEY = "magnitude.record"


@define
class Record:
    started: float = field(factory=time.monotonic)
    route: str = "other"
    """Its pattern, so that clients cannot make up values of a metric's label."""
    status: int | None = None
    tally: Tally | None = None
    error: MagnitudeError | None = None

    @property
    def outcome(self) -> int | None:
        """The status, had it been sent last: a stream can fail after its 200."""
        return status_of(self.error) if self.error else self.status

    def describe(self) -> str:
        parts = [f"{self.outcome} in {time.monotonic() - self.started:.2f} s"]
        if (tally := self.tally) and tally.prompt:
            parts += self._describe_work(tally)
        if self.error:
            parts.append(_without_text(self.error))
        return ", ".join(parts)

    def _describe_work(self, tally: Tally) -> Iterator[str]:
        yield tally.model
        if tally.first_token_time is None:
            yield f"{tally.prompt} prompt tokens"
            return
        yield f"{tally.cached} cached + {tally.new} new + {tally.generated} generated tokens"
        yield f"first after {tally.first_token_time - self.started:.2f} s"
        if seconds := tally.prefill_seconds:
            yield f"prefill {tally.new / seconds:.1f} tok/s"
        if tally.generated > 1 and (seconds := tally.decode_seconds):
            yield f"decode {(tally.generated - 1) / seconds:.1f} tok/s"
        if tally.drafted:
            yield f"{tally.accepted} of {tally.drafted} drafts accepted"
        if tally.inline_calls:
            yield f"inline calls {tally.inline_calls}"
        if tally.diverged_at is not None:
            yield f"diverged at token {tally.diverged_at}"


def _without_text(error: MagnitudeError) -> str:
    """A refusal or a failing template can quote the request, so only its kind is given."""
    may_quote = isinstance(error, RequestError | CheckpointError | UnsupportedError)
    if not may_quote or isinstance(error, ContextOverflowError):
        return str(error)
    param = error.param if isinstance(error, RequestError) else None
    return type(error).__name__ + (f" at {param}" if param else "")


def record_of(scope: Scope) -> Record:
    record: Record = scope[_KEY]
    return record


class AccessLog:
    def __init__(self, app: ASGIApp, observe: Callable[[Record], None]) -> None:
        self._app = app
        self._observe = observe

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope[_KEY] = Record()

        async def send_noting_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_noting_status)
        finally:
            self._observe(record)
            path = quote(scope["path"])[:100]
            from_page = scope["method"] == "GET" and path.startswith((PAGE_API, PAGE_FILES))
            level = logging.DEBUG if from_page or path in ("/health", "/metrics") else logging.INFO
            log.log(level, "%s %s %s", scope["method"][:16], path, record.describe())
