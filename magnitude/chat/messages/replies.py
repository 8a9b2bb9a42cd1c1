"""Makes a reply's parts into the message that a client would send back."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from magnitude.chat.conversation import (
    Answer,
    CallArguments,
    CallStart,
    Conversation,
    Message,
    Part,
    Reasoning,
    ToolCall,
)


def join_replies(messages: Iterable[Message]) -> Iterator[Message]:
    """Joins a reply's reasoning, text and calls, which some protocols send back separately."""
    for role, group in groupby(messages, lambda message: message.role):
        if role != "assistant":
            yield from group
            continue
        turn = list(group)
        yield Message(
            role,
            "".join(message.content for message in turn),
            reasoning="".join(message.reasoning or "" for message in turn) or None,
            tool_calls=tuple(call for message in turn for call in message.tool_calls),
        )


def with_reply(conversation: Conversation, parts: Sequence[Part]) -> list[Message]:
    """The conversation's messages, ending with the whole reply."""
    messages, reply = list(conversation.messages), gather(parts)
    if conversation.continues_reply:
        [reply] = join_replies([messages.pop(), reply])
    return [*messages, reply]


def gather(parts: Sequence[Part]) -> Message:
    calls: list[tuple[str, list[str]]] = []
    for part in parts:
        if isinstance(part, CallStart):
            calls.append((part.name, []))
        elif isinstance(part, CallArguments):
            calls[-1][1].append(part.text)
    return Message(
        "assistant",
        "".join(part.text for part in parts if isinstance(part, Answer)),
        reasoning="".join(part.text for part in parts if isinstance(part, Reasoning)) or None,
        tool_calls=tuple(
            ToolCall(f"call{index:05d}", name, "".join(pieces))
            for index, (name, pieces) in enumerate(calls)
        ),
    )
