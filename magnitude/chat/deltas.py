"""A reply's deltas with its reasoning and tool calls set apart, for Python and the terminal."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from attrs import frozen

from magnitude.chat.conversation import Answer, CallStart, Reasoning
from magnitude.chat.guide import ReplyDelta
from magnitude.chat.json_schema.validation import BreachError, ReplyCheck
from magnitude.engine.request import Delta
from magnitude.engine.stream import DeltaStream


@frozen(kw_only=True)
class ChatDelta(Delta):
    """A delta of a chat, whose `text` is the answer alone."""

    reasoning: str = ""
    tool_calls: Sequence[dict[str, Any]] = ()
    """The whole calls, on the last delta, and shaped as `messages` takes them back."""


class DeltaReader:
    def __init__(self, check: ReplyCheck | None) -> None:
        self._check = check
        self._calls: list[tuple[str, list[str]]] = []

    def read(self, delta: Delta) -> ChatDelta:
        assert isinstance(delta, ReplyDelta)
        if self._check:
            self._check.add(delta.parts, delta.whole_calls, delta.finish_reason == "stop")
        text = reasoning = ""
        for part in delta.parts:
            if isinstance(part, Answer):
                text += part.text
            elif isinstance(part, Reasoning):
                reasoning += part.text
            elif isinstance(part, CallStart):
                self._calls.append((part.name, []))
            else:
                self._calls[-1][1].append(part.text)
        calls = [
            {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": name, "arguments": "".join(pieces)},
            }
            for name, pieces in (self._calls if delta.finish_reason else ())
        ]
        return ChatDelta(
            tokens=delta.tokens,
            text=text,
            logprobs=delta.logprobs,
            finish_reason=delta.finish_reason,
            reasoning=reasoning,
            tool_calls=calls,
        )


class ChatStream(Iterator[ChatDelta]):
    """Closing, dropping or interrupting it cancels the request."""

    def __init__(self, stream: DeltaStream, reader: DeltaReader) -> None:
        self._stream = stream
        self._reader = reader

    def __next__(self) -> ChatDelta:
        try:
            return self._reader.read(next(self._stream))
        except BreachError:
            self.close()
            raise

    def close(self) -> None:
        self._stream.close()
