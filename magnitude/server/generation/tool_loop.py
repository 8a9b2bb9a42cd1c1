"""Answers calls of inline tools, so that several replies of the model reach the client as one.

Each round is rendered as if the client had answered the call, and so continues from the state that
the round before it has just left in the prefix cache.
"""

import asyncio
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress

from attrs import define, evolve, field

from magnitude.chat.conversation import (
    Answer,
    CallStart,
    Conversation,
    Message,
    Part,
    Reasoning,
    ToolCall,
)
from magnitude.chat.messages.replies import with_reply
from magnitude.chat.syntax import common_prefix_length
from magnitude.errors import ContextOverflowError
from magnitude.server.controls.inline_tools import Caller
from magnitude.server.generation.outputs import Generation
from magnitude.server.generation.reply import Output, Tally
from magnitude.server.models.served import ChatRequest, Choice, ServedModel

MAX_CALLS = 8
"""For each choice. After them a grammar keeps the model from calling an inline tool."""


@define
class _Strand:
    """One of the client's choices, through all its rounds."""

    choice: int
    conversation: Conversation
    parts: list[Part] = field(factory=list)
    """Of this round, with the calls that the client does not see."""
    hiding: bool = False
    """Whether the latest call is one of those."""
    unbroken: set[type] = field(factory=set)
    """The kinds of text that an earlier round has shown, and this one has not."""
    calls: int = 0
    generated: int = 0


class Rounds:
    """Stands in for a generation's `take`, once that has been submitted."""

    def __init__(
        self, served: ServedModel, request: ChatRequest, generation: Generation, tally: Tally
    ) -> None:
        self._served = served
        self._decoding = request.decoding
        self._generation = generation
        self._tally = tally
        self._callers: Mapping[str, Caller] = served.inline_tools(request.conversation)
        self._strands = [_Strand(n, request.conversation) for n in range(request.decoding.choices)]
        """For each of the generation's sequences."""
        self._calling: list[_Strand] = []
        self._out_of_room: list[_Strand] = []

    def take(self) -> Iterator[tuple[int, Output]]:
        while self._out_of_room:
            yield self._out_of_room.pop().choice, Output(finish_reason="length")
        for sequence, output in self._generation.take():
            strand = self._strands[sequence]
            strand.parts += output.parts
            shown = [
                self._apart(strand, part) for part in output.parts if self._shows(strand, part)
            ]
            output = evolve(output, parts=shown)
            if output.finish_reason:
                strand.generated += self._generation.generated(sequence)
            if output.finish_reason == "stop" and not output.stop_string and self._waits(strand):
                self._calling.append(strand)
                output = evolve(output, finish_reason=None)
            yield strand.choice, output

    async def resume(self, preparers: Executor) -> bool:
        """For when every sequence has ended. Returns whether there will be more to take."""
        loop = asyncio.get_running_loop()
        calling, self._calling = self._calling, []
        for strand in calling:
            following = None
            if strand.generated != self._decoding.max_tokens:
                await self._answer(strand)
                with suppress(ContextOverflowError):
                    following = await loop.run_in_executor(preparers, self._prepare, strand)
            if following:
                self._strands.append(strand)
                await loop.run_in_executor(preparers, self._generation.add, following)
            else:
                self._out_of_room.append(strand)
        return bool(calling)

    def _is_inline(self, strand: _Strand, name: str) -> bool:
        """A client that has no tools could not answer even a misspelt call."""
        return name in self._callers or not strand.conversation.tools

    def _shows(self, strand: _Strand, part: Part) -> bool:
        if isinstance(part, CallStart):
            strand.hiding = self._is_inline(strand, part.name)
        return isinstance(part, Answer | Reasoning) or not strand.hiding

    def _apart(self, strand: _Strand, part: Part) -> Part:
        if isinstance(part, Answer | Reasoning) and type(part) in strand.unbroken:
            strand.unbroken.remove(type(part))
            return evolve(part, text=f"\n\n{part.text}")
        return part

    def _waits(self, strand: _Strand) -> bool:
        """A reply that also calls a tool of the client's must go to the client. Its inline calls
        are dropped unrun, since their results could not reach the model."""
        names = {part.name for part in strand.parts if isinstance(part, CallStart)}
        inline = all(self._is_inline(strand, name) for name in names)
        return bool(names) and inline and strand.calls < MAX_CALLS

    async def _answer(self, strand: _Strand) -> None:
        conversation = strand.conversation
        messages = with_reply(conversation, strand.parts)
        for call in messages[-1].tool_calls:
            messages.append(Message("tool", await self._result(strand, call), call_id=call.id))
        allowed = conversation.callable_tools
        if strand.calls == MAX_CALLS:
            own = (tool.name for tool in conversation.tools)
            allowed = [name for name in own if allowed is None or name in allowed]
        strand.conversation = evolve(
            conversation,
            messages=messages,
            continues_reply=False,
            tool_choice="auto",
            callable_tools=allowed,
        )
        strand.unbroken |= {type(part) for part in strand.parts}
        strand.parts = []

    async def _result(self, strand: _Strand, call: ToolCall) -> str:
        if strand.calls == MAX_CALLS:
            return f"Error: one reply may make only {MAX_CALLS} such calls."
        strand.calls += 1
        if call.name not in self._callers:
            return f"Error: there is no such tool, only {', '.join(self._callers)}."
        self._tally.inline_calls += 1
        return await self._callers[call.name].call(call.arguments)

    def _prepare(self, strand: _Strand) -> Choice:
        limit = self._decoding.max_tokens
        decoding = evolve(self._decoding, choices=1, max_tokens=limit and limit - strand.generated)
        [choice] = self._served.prepare(ChatRequest(strand.conversation, decoding))
        first, request = self._generation.choices[strand.choice].request, choice.request
        # The client's next turn lacks these rounds, so it needs the snapshots from before them.
        shared = common_prefix_length(first.prompt, request.prompt)
        boundaries = {*request.boundaries, *(at for at in first.boundaries if at <= shared)}
        request = evolve(request, sampling=first.sampling, boundaries=sorted(boundaries))
        return evolve(choice, request=request)
