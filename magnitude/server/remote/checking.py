"""Holds a remote model's replies to what a local one's are held to."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator

from attrs import evolve

from magnitude.chat.conversation import Answer, CallStart, Conversation
from magnitude.chat.json_schema.validation import ReplyContract, Validator, promise_of
from magnitude.server.generation.reply import Output

_VALIDATOR = Validator()


async def promised(conversation: Conversation) -> ReplyContract:
    begun = conversation.messages[-1].content if conversation.continues_reply else ""
    return await asyncio.to_thread(promise_of, conversation, _VALIDATOR, begun)


async def checked(
    outputs: AsyncIterator[tuple[int, Output]], promise: ReplyContract, choices: int
) -> AsyncIterator[tuple[int, Output]]:
    """A remote model's calls arrive with the end of their choice."""
    checks, calls = [promise.check() for _ in range(choices)], Counter[int]()
    answered = set(range(choices) if promise.begun else ())
    async for choice, output in outputs:
        calls[choice] += sum(isinstance(part, CallStart) for part in output.parts)
        if calls[choice] or any(isinstance(p, Answer) and p.text.strip() for p in output.parts):
            answered.add(choice)
        if output.finish_reason and choice not in answered:
            output = evolve(output, finish_reason="length")
        if check := checks[choice]:
            complete = output.finish_reason == "stop"
            whole = calls[choice] if complete else max(0, calls[choice] - 1)
            await asyncio.to_thread(check.add, output.parts, whole, complete)
        yield choice, output
