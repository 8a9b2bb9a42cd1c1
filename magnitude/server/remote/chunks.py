"""Reads a remote model's stream. What is malformed raises `RequestError`, as `Fields` does."""

import re
import time
from collections.abc import Iterator

from attrs import define, field

from magnitude.chat.conversation import Answer, CallArguments, CallStart, Part, Reasoning
from magnitude.chat.messages.custom_tools import finished_arguments
from magnitude.errors import RequestError
from magnitude.server.generation.reply import Output, Tally
from magnitude.server.params.fields import Fields

MAX_EVENT_BYTES = 4 * 2**20
MAX_REPLY_CHARACTERS = 16 * 2**20
MAX_CALLS = 1024
_COUNTS = range(2**40)
_LINE_END = re.compile(rb"\r\n|\r|\n")


class Events:
    """Divides bytes into the data of server-sent events."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._after_return = False

    def feed(self, received: bytes) -> Iterator[bytes]:
        new = received.removeprefix(b"\n") if self._after_return else received
        self._after_return = received.endswith(b"\r") if received else self._after_return
        *ended, rest = _LINE_END.split(new)
        for end in ended:
            line, self._line = self._line + end, bytearray()
            name, _, value = line.partition(b":")
            if name == b"data":
                self._data += value + b"\n"
            elif not line and (data := bytes(self._data.strip())):
                self._data.clear()
                yield data
        self._line += rest
        if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
            raise RequestError(f"an event is larger than {MAX_EVENT_BYTES >> 20} MiB")


@define
class _Call:
    index: int | None
    id: str | None
    name: str = ""
    arguments: list[str] = field(factory=list)


@define
class _Choice:
    calls: list[_Call] = field(factory=list)
    """Held back until the end, since servers may interleave their pieces."""
    finished: bool = False


class Chunks:
    def __init__(self, choices: int, tally: Tally) -> None:
        self._choices = [_Choice() for _ in range(choices)]
        self._tally = tally
        self._characters = 0

    @property
    def finished(self) -> bool:
        return all(choice.finished for choice in self._choices)

    def read(self, chunk: Fields) -> Iterator[tuple[int, Output]]:
        if (usage := chunk.object("usage")).values:
            self._count(usage)
        for entry in chunk.objects("choices"):
            index = entry.integer("index", range(len(self._choices))) or 0
            if self._choices[index].finished:
                continue
            output = self._output(self._choices[index], entry)
            if output.parts or output.finish_reason:
                self._tally.last_token_time = time.monotonic()
                self._tally.first_token_time = self._tally.first_token_time or time.monotonic()
                yield index, output

    def _output(self, choice: _Choice, entry: Fields) -> Output:
        delta = entry.object("delta")
        parts: list[Part] = []
        if reasoning := self._text(delta, "reasoning_content") or self._text(delta, "reasoning"):
            parts.append(Reasoning(reasoning))
        if answer := self._text(delta, "content") + self._text(delta, "refusal"):
            parts.append(Answer(answer))
        for piece in delta.objects("tool_calls"):
            call, function = _call_of(choice.calls, piece), piece.object("function")
            call.name = call.name or self._text(function, "name")
            if arguments := self._text(function, "arguments"):
                call.arguments.append(arguments)
        if not (reason := entry.text("finish_reason")):
            return Output(parts)
        choice.finished = True
        # A filter may also end a reply, in the middle of a call.
        ended = reason in ("stop", "tool_calls", "eos", "eos_token", "end_turn", "stop_sequence")
        whole = ended
        for call in choice.calls:
            if not call.name:
                raise RequestError("a tool call has no name")
            arguments = "".join(call.arguments) or ("{}" if ended else "")
            whole = whole and finished_arguments(arguments) is not None
            parts += [CallStart(call.name), CallArguments(arguments)]
        return Output(parts, finish_reason="stop" if whole else "length")

    def _text(self, fields: Fields, name: str) -> str:
        text = fields.text(name) or ""
        self._characters += len(text)
        if self._characters > MAX_REPLY_CHARACTERS:
            raise RequestError(f"the reply is longer than {MAX_REPLY_CHARACTERS} characters")
        return text

    def _count(self, usage: Fields) -> None:
        tally = self._tally
        tally.prompt = usage.integer("prompt_tokens", _COUNTS) or 0
        tally.generated = usage.integer("completion_tokens", _COUNTS) or 0
        cached = usage.object("prompt_tokens_details").integer("cached_tokens", _COUNTS)
        tally.cached = min(cached or 0, tally.prompt)
        details = usage.object("completion_tokens_details")
        tally.reasoning = details.integer("reasoning_tokens", _COUNTS) or 0


def _call_of(calls: list[_Call], piece: Fields) -> _Call:
    """Some servers give all calls one index, or none, and tell them apart by id alone. Some give
    no id either, and send each call whole."""
    index, id = piece.integer("index"), piece.text("id") or None
    call = next((c for c in reversed(calls) if c.index == index and id in (None, c.id)), None)
    if call and (id or not _starts_another(call, piece.object("function"))):
        return call
    if len(calls) == MAX_CALLS:
        raise RequestError(f"the reply has over {MAX_CALLS} tool calls")
    calls.append(_Call(index, id))
    return calls[-1]


def _starts_another(call: _Call, function: Fields) -> bool:
    """A name alone does not tell, since some servers repeat it in every piece."""
    if not (call.name and (name := function.text("name"))):
        return False
    ended = bool(call.arguments) and call.arguments[-1].rstrip().endswith("}")
    return name != call.name or (ended and (function.text("arguments") or "").startswith("{"))
