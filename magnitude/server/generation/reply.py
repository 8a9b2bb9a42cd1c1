"""What a protocol is told of an answer, and what it must be able to say about it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from attrs import define, frozen

from magnitude.chat.conversation import Part
from magnitude.engine.request import FinishReason, TokenLogprob
from magnitude.errors import MagnitudeError
from magnitude.server.params.sampling import GenerationBody

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
"""ASCII only: some clients split event streams at Unicode line separators."""


@frozen
class Output:
    """The next stretch of one choice."""

    parts: Sequence[Part] = ()
    logprobs: Sequence[TokenLogprob] = ()
    finish_reason: FinishReason | None = None
    stop_string: str | None = None


@define
class Tally:
    """A request's tokens so far. A prompt counts once, however many choices it has."""

    model: str
    prompt: int = 0
    cached: int = 0
    generated: int = 0
    reasoning: int = 0
    drafted: int = 0
    accepted: int = 0
    inline_calls: int = 0
    diverged_at: int | None = None
    submitted_time: float = 0
    first_token_time: float | None = None
    last_token_time: float = 0

    @property
    def new(self) -> int:
        return self.prompt - self.cached

    @property
    def prefill_seconds(self) -> float:
        """With any time spent in the engine's queue."""
        return 0 if self.first_token_time is None else self.first_token_time - self.submitted_time

    @property
    def decode_seconds(self) -> float:
        return 0 if self.first_token_time is None else self.last_token_time - self.first_token_time


class Reply(ABC):
    """A protocol's wording of one answer. The methods that return text return server-sent events.

    A stream may open before its model has loaded, when the tally has only the name asked for.
    """

    token_bytes: Callable[[int], bytes]
    """Set before the first `add`."""

    def __init__(self, body: GenerationBody) -> None:
        self.streamed = body.stream
        self.shows_reasoning = body.include_reasoning and not body.exclude_reasoning
        self.asked_model = body.model
        self.tally = Tally(self.asked_model or "")

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def add(self, choice: int, output: Output) -> str:
        """Also called for an answer that is not streamed, before `whole`."""

    @abstractmethod
    def heartbeat(self) -> str:
        """A real event: clients that time out on silence do not count comments."""

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, error: MagnitudeError) -> str: ...

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    def needs_stream(self, error: MagnitudeError) -> bool:
        """Whether clients look for this error in the stream, though it could have a status."""
        return False


def named_event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"
