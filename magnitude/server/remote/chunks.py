"""Reads a remote model's stream. What is malformed raises `RequestError`."""

import time
from collections.abc import Iterator
from typing import Annotated

from attrs import define, field

from magnitude.chat.conversation import Answer, CallArguments, CallStart, Part, Reasoning
from magnitude.chat.messages.custom_tools import finished_arguments
from magnitude.errors import RequestError
from magnitude.server.generation.outputs import ChoiceOutput, RequestStats
from magnitude.utils import validation as v
from magnitude.utils.sse import MAX_REPLY_CHARACTERS

MAX_CALLS = 1024


# No message may quote what a remote server sent, since it is logged.
_Count = Annotated[int, v.whole(0, 2**40 - 1, quote=False)]
_Index = Annotated[v.WholeNumber, v.must("be a whole number")]


class _FunctionDelta(v.Payload):
    name: str = ""
    arguments: str = ""


class _CallDelta(v.Payload):
    index: _Index | None = None
    id: str = ""
    function: _FunctionDelta = _FunctionDelta()


class _MessageDelta(v.Payload):
    reasoning_content: str = ""
    reasoning: Annotated[str | None, v.ignored_beside("reasoning_content")] = None
    content: str = ""
    refusal: str = ""
    tool_calls: v.Items[_CallDelta] = ()


class _ChunkChoice(v.Payload):
    index: _Index = 0
    delta: _MessageDelta = _MessageDelta()
    finish_reason: str = ""


class _TokenDetails(v.Payload):
    cached_tokens: _Count = 0
    reasoning_tokens: _Count = 0


class _ChunkUsage(v.Payload):
    prompt_tokens: _Count = 0
    completion_tokens: _Count = 0
    prompt_tokens_details: _TokenDetails = _TokenDetails()
    completion_tokens_details: _TokenDetails = _TokenDetails()


class Chunk(v.Payload):
    """One event of a streamed chat completion."""

    usage: Annotated[_ChunkUsage | None, v.replace({})] = None
    choices: v.Items[_ChunkChoice] = ()


@define
class _PartialCall:
    index: int | None
    id: str
    name: str = ""
    arguments: list[str] = field(factory=list)


@define
class _PartialChoice:
    calls: list[_PartialCall] = field(factory=list)
    """The calls are held back until the end, since servers may interleave their pieces."""
    finished: bool = False


class ChunkReader:
    """Turns a remote model's chunks into outputs, and counts their tokens."""

    def __init__(self, choices: int, stats: RequestStats) -> None:
        self._choices = [_PartialChoice() for _ in range(choices)]
        self._stats = stats
        self._characters = 0

    @property
    def finished(self) -> bool:
        return all(choice.finished for choice in self._choices)

    def read(self, chunk: Chunk) -> Iterator[tuple[int, ChoiceOutput]]:
        if chunk.usage:
            self._count(chunk.usage)
        for n, entry in enumerate(chunk.choices):
            if not 0 <= (index := entry.index) < len(self._choices):
                raise v.invalid(
                    f"choices[{n}].index", f"must be from 0 to {len(self._choices) - 1}"
                )
            if self._choices[index].finished:
                continue
            output = self._output(self._choices[index], entry)
            if output.parts or output.finish_reason:
                self._stats.last_token_time = time.monotonic()
                self._stats.first_token_time = self._stats.first_token_time or time.monotonic()
                yield index, output

    def _output(self, choice: _PartialChoice, entry: _ChunkChoice) -> ChoiceOutput:
        delta = entry.delta
        parts: list[Part] = []
        if reasoning := self._counted(delta.reasoning_content or delta.reasoning or ""):
            parts.append(Reasoning(reasoning))
        if answer := self._counted(delta.content + delta.refusal):
            parts.append(Answer(answer))
        for piece in delta.tool_calls:
            call = _call_of(choice.calls, piece)
            call.name = call.name or self._counted(piece.function.name)
            if arguments := self._counted(piece.function.arguments):
                call.arguments.append(arguments)
        if not (reason := entry.finish_reason):
            return ChoiceOutput(parts)
        choice.finished = True
        # A filter may also end a reply, in the middle of a call.
        ended = reason in ("stop", "tool_calls", "eos", "eos_token", "end_turn", "stop_sequence")
        complete = ended
        for call in choice.calls:
            if not call.name:
                raise RequestError("a tool call has no name")
            arguments = "".join(call.arguments) or ("{}" if ended else "")
            complete = complete and finished_arguments(arguments) is not None
            parts += [CallStart(call.name), CallArguments(arguments)]
        return ChoiceOutput(parts, finish_reason="stop" if complete else "length")

    def _counted(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > MAX_REPLY_CHARACTERS:
            raise RequestError(f"the reply is longer than {MAX_REPLY_CHARACTERS} characters")
        return text

    def _count(self, usage: _ChunkUsage) -> None:
        stats = self._stats
        stats.prompt, stats.generated = usage.prompt_tokens, usage.completion_tokens
        stats.cached = min(usage.prompt_tokens_details.cached_tokens, stats.prompt)
        stats.reasoning = usage.completion_tokens_details.reasoning_tokens


def _call_of(calls: list[_PartialCall], piece: _CallDelta) -> _PartialCall:
    """Some servers give all calls one index, or none, and tell them apart by id alone. Some give
    no id either, and send each call whole."""
    index, id = piece.index, piece.id
    call = next((c for c in reversed(calls) if c.index == index and id in ("", c.id)), None)
    if call and (id or not _starts_another(call, piece.function)):
        return call
    if len(calls) == MAX_CALLS:
        raise RequestError(f"the reply has over {MAX_CALLS} tool calls")
    calls.append(_PartialCall(index, id))
    return calls[-1]


def _starts_another(call: _PartialCall, function: _FunctionDelta) -> bool:
    """A name alone does not tell, since some servers repeat it in every piece."""
    if not (call.name and function.name):
        return False
    ended = bool(call.arguments) and call.arguments[-1].rstrip().endswith("}")
    return function.name != call.name or (ended and function.arguments.startswith("{"))
