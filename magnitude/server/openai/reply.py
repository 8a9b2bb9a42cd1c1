"""The envelope that chat completions and completions put around their choices."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from magnitude.engine.request import Delta
from magnitude.errors import MagnitudeError
from magnitude.server.delivery import to_json
from magnitude.server.fields import Fields
from magnitude.server.openai.errors import error_body
from magnitude.server.service import ServedModel

_DONE = "data: [DONE]\n\n"
_NO_OUTPUT = Delta(tokens=(), text="")


class OpenAIReply(ABC):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: Fields, served: ServedModel) -> None:
        self.streamed = body.flag("stream")
        self._include_usage = body.object("stream_options").flag("include_usage")
        self._served = served
        self._envelope = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": self.CHUNK_OBJECT if self.streamed else self.OBJECT,
            "created": int(time.time()),
            "model": served.model.name,
        }

    @abstractmethod
    def _content(self, choice: int, output: Delta) -> dict[str, Any]:
        """The fields of a choice that hold its text and log-probabilities."""

    def opening(self) -> str:
        return ""

    def delta(self, choice: int, delta: Delta) -> str:
        if not (delta.text or delta.logprobs or delta.finish_reason):
            return ""
        return self._chunk([self._choice(choice, delta)])

    def heartbeat(self, choice: int) -> str:
        """An empty chunk: clients that time out on silence do not count comments."""
        return self._chunk([self._choice(choice, _NO_OUTPUT)])

    def closing(self, prompt_tokens: int, generated_tokens: int) -> str:
        if not self._include_usage:
            return _DONE
        return self._chunk([], _usage(prompt_tokens, generated_tokens)) + _DONE

    def failure(self, error: MagnitudeError) -> str:
        return _event(error_body(error)) + _DONE

    def whole(self, choices: Sequence[Delta], prompt_tokens: int) -> dict[str, Any]:
        return {
            **self._envelope,
            "choices": [self._choice(choice, output) for choice, output in enumerate(choices)],
            "usage": _usage(prompt_tokens, sum(len(output.tokens) for output in choices)),
        }

    def _choice(self, choice: int, output: Delta) -> dict[str, Any]:
        content = self._content(choice, output)
        return {"index": choice, **content, "finish_reason": output.finish_reason}

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> str:
        chunk = {**self._envelope, "choices": choices}
        return _event({**chunk, "usage": usage} if self._include_usage else chunk)


def finite(logprob: float) -> float:
    """JSON has no infinity. This is the floor that OpenAI reports."""
    return float(logprob) if logprob > -9999 else -9999.0


def _event(data: dict[str, Any]) -> str:
    return f"data: {to_json(data)}\n\n"


def _usage(prompt_tokens: int, generated_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated_tokens,
        "total_tokens": prompt_tokens + generated_tokens,
    }
