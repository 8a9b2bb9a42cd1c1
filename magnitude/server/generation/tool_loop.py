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
from magnitude.server.controls.inline_tools import ToolRunner
from magnitude.server.generation.outputs import ChoiceOutput, OutputCollector, RequestStats
from magnitude.server.models.served import ChatRequest, SequenceRequest, ServedModel

MAX_CALLS = 8
"""The inline calls that one choice may make. After them, a grammar forbids any more."""


@define
class _ChoiceState:
    """One of the client's choices, through all its rounds."""

    choice: int
    conversation: Conversation
    parts: list[Part] = field(factory=list)
    """This round's parts, with the calls that the client does not see."""
    hiding: bool = False
    """Whether the latest call is one of those."""
    unbroken: set[type] = field(factory=set)
    """The kinds of text that an earlier round has shown, and this one has not."""
    calls: int = 0
    generated: int = 0


class ToolLoop:
    """Stands in for a collector's `take`: it hides inline calls, answers them and goes on."""

    def __init__(
        self,
        served: ServedModel,
        request: ChatRequest,
        collector: OutputCollector,
        stats: RequestStats,
    ) -> None:
        self._served = served
        self._params = request.params
        self._collector = collector
        self._stats = stats
        self._runners: Mapping[str, ToolRunner] = served.inline_tools(request.conversation)
        self._states = [
            _ChoiceState(n, request.conversation) for n in range(request.params.choices)
        ]
        """The choice that each of the collector's sequences belongs to."""
        self._calling: list[_ChoiceState] = []
        self._out_of_room: list[_ChoiceState] = []

    def take(self) -> Iterator[tuple[int, ChoiceOutput]]:
        while self._out_of_room:
            yield self._out_of_room.pop().choice, ChoiceOutput(finish_reason="length")
        for sequence, output in self._collector.take():
            state = self._states[sequence]
            state.parts += output.parts
            shown = [self._apart(state, part) for part in output.parts if self._shows(state, part)]
            output = evolve(output, parts=shown)
            if output.finish_reason:
                state.generated += self._collector.generated(sequence)
            if output.finish_reason == "stop" and not output.stop_string and self._waits(state):
                self._calling.append(state)
                output = evolve(output, finish_reason=None)
            yield state.choice, output

    async def resume(self, prompt_threads: Executor) -> bool:
        """Starts the next round once all sequences have ended. Returns whether there is more."""
        loop = asyncio.get_running_loop()
        calling, self._calling = self._calling, []
        for state in calling:
            following = None
            if state.generated != self._params.max_tokens:
                await self._answer(state)
                with suppress(ContextOverflowError):
                    following = await loop.run_in_executor(prompt_threads, self._prepare, state)
            if following:
                self._states.append(state)
                await loop.run_in_executor(prompt_threads, self._collector.add, following)
            else:
                self._out_of_room.append(state)
        return bool(calling)

    def _is_inline(self, state: _ChoiceState, name: str) -> bool:
        """A client that has no tools could not answer even a misspelt call."""
        return name in self._runners or not state.conversation.tools

    def _shows(self, state: _ChoiceState, part: Part) -> bool:
        if isinstance(part, CallStart):
            state.hiding = self._is_inline(state, part.name)
        return isinstance(part, Answer | Reasoning) or not state.hiding

    def _apart(self, state: _ChoiceState, part: Part) -> Part:
        if isinstance(part, Answer | Reasoning) and type(part) in state.unbroken:
            state.unbroken.remove(type(part))
            return evolve(part, text=f"\n\n{part.text}")
        return part

    def _waits(self, state: _ChoiceState) -> bool:
        """A reply that also calls a tool of the client's must go to the client. Its inline calls
        are dropped unrun, since their results could not reach the model."""
        names = {part.name for part in state.parts if isinstance(part, CallStart)}
        inline = all(self._is_inline(state, name) for name in names)
        return bool(names) and inline and state.calls < MAX_CALLS

    async def _answer(self, state: _ChoiceState) -> None:
        conversation = state.conversation
        messages = with_reply(conversation, state.parts)
        for call in messages[-1].tool_calls:
            messages.append(Message("tool", await self._result(state, call), call_id=call.id))
        allowed = conversation.callable_tools
        if state.calls == MAX_CALLS:
            own = (tool.name for tool in conversation.tools)
            allowed = [name for name in own if allowed is None or name in allowed]
        state.conversation = evolve(
            conversation,
            messages=messages,
            continues_reply=False,
            tool_choice="auto",
            callable_tools=allowed,
        )
        state.unbroken |= {type(part) for part in state.parts}
        state.parts = []

    async def _result(self, state: _ChoiceState, call: ToolCall) -> str:
        if state.calls == MAX_CALLS:
            return f"Error: one reply may make only {MAX_CALLS} such calls."
        state.calls += 1
        if call.name not in self._runners:
            return f"Error: there is no such tool, only {', '.join(self._runners)}."
        self._stats.inline_calls += 1
        return await self._runners[call.name].call(call.arguments)

    def _prepare(self, state: _ChoiceState) -> SequenceRequest:
        limit = self._params.max_tokens
        params = evolve(self._params, choices=1, max_tokens=limit and limit - state.generated)
        [choice] = self._served.prepare(ChatRequest(state.conversation, params))
        first, request = self._collector.choices[state.choice].request, choice.request
        # The client's next turn lacks these rounds, so it needs the snapshots from before them.
        shared = common_prefix_length(first.prompt, request.prompt)
        boundaries = {*request.boundaries, *(at for at in first.boundaries if at <= shared)}
        request = evolve(request, sampling=first.sampling, boundaries=sorted(boundaries))
        return evolve(choice, request=request)
