"""A reply's deltas with its reasoning and tool calls set apart, for Python and the terminal."""

import secrets
from collections.abc import Container, Iterator, Sequence
from typing import Any

from attrs import frozen

from magnitude.chat.conversation import Answer, CallStart, Reasoning
from magnitude.chat.parser import ReplyParser
from magnitude.engine.request import Delta
from magnitude.engine.waiting import Stream


@frozen(kw_only=True)
class ChatDelta(Delta):
    """Its `text` is the answer alone."""

    reasoning: str = ""
    tool_calls: Sequence[dict[str, Any]] = ()
    """Whole, on the last delta, and shaped as `messages` takes them back."""


class DeltaReader:
    def __init__(self, parser: ReplyParser, stop_tokens: Container[int]) -> None:
        self._parser = parser
        self._stop_tokens = stop_tokens
        self._calls: list[tuple[str, list[str]]] = []

    def read(self, delta: Delta) -> ChatDelta:
        parts = self._parser.feed(delta.text)
        if delta.finish_reason:
            # A stop string ends a reply with the same reason as the model itself does.
            parts += self._parser.finish(cut_short=delta.tokens[-1] not in self._stop_tokens)
        text = reasoning = ""
        for part in parts:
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
            finish_reason="length" if self._parser.unfinished else delta.finish_reason,
            reasoning=reasoning,
            tool_calls=calls,
        )


class ChatStream(Iterator[ChatDelta]):
    """Closing, dropping or interrupting it cancels the request."""

    def __init__(self, stream: Stream, reader: DeltaReader) -> None:
        self._stream = stream
        self._reader = reader

    def __next__(self) -> ChatDelta:
        return self._reader.read(next(self._stream))

    def close(self) -> None:
        self._stream.close()
