"""Reads the body of POST /v1/messages."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from magnitude.chat.conversation import Conversation, Message, Role, ToolCall
from magnitude.chat.messages.attachments import Attachment, refuse_unseen
from magnitude.chat.messages.reader import join_replies
from magnitude.server.generation.reply import Reply
from magnitude.server.models.served import ChatRequest
from magnitude.server.params.fields import Fields
from magnitude.server.params.options import with_options
from magnitude.server.params.sampling import read_decoding
from magnitude.server.params.unsupported import empty, refuse
from magnitude.server.protocols.anthropic.reply import MessageReply
from magnitude.server.protocols.anthropic.tools import CHANGES, changed_name, read_tools

_ROLES: Mapping[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
_ELSEWHERE = dict.fromkeys(["logprobs", "top_logprobs", "n_probs", "instructions"], empty)
_READABLE = ("text", "content")
"""The sources of a document that hold its text."""
# Claude Code's first line differs between conversations, so they would share no prefix.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


def read_message(body: Fields) -> tuple[ChatRequest, Reply]:
    refuse(body, _ELSEWHERE, "in Messages")
    decoding, conversation = read_decoding(body, most_choices=1), read_conversation(body)
    # Counting refuses no picture: its caller is an agent, which may be about to drop one.
    turns = [turn for message in body.objects("messages") for turn in _turns(message)]
    refuse_unseen(turns, conversation.continues_reply)
    return ChatRequest(conversation, decoding), MessageReply(body)


def read_conversation(body: Fields) -> Conversation:
    messages = body.objects("messages")
    history = [*join_replies(message for given in messages for message in _messages(given))]
    if not history:
        raise body.error("messages", "must be a list of at least one message")
    changes = [block for given in messages for block in _of_type(given.blocks("content"), *CHANGES)]
    conversation = Conversation(
        messages=[*_system(body.blocks("system")), *history],
        tools=read_tools(body.objects("tools"), changes),
        thinking=False,
        continues_reply=history[-1].role == "assistant" and not history[-1].tool_calls,
    )
    body.object("output_config")  # Other protocols pass over one that is not an object.
    return with_options(conversation, body, lambda tool: tool.unwrapped("function").name())


def _turns(message: Fields) -> Iterator[tuple[Role, list[Attachment]]]:
    blocks = message.blocks("content")
    attached = [*_attachments(blocks)]
    for read in _messages(message):
        yield read.role, attached if read.role == "user" else []


def _attachments(blocks: Sequence[Fields]) -> Iterator[Attachment]:
    for block in _of_type(blocks, "image", "document", "container_upload"):
        if (source := block.object("source")).get("type") in _READABLE:
            yield from _attachments(source.blocks("content"))
        else:
            # Claude Code drops a block that an error names in this way. Otherwise it would join
            # the refused message to the next one, and every later turn would fail.
            kind = block.required_text("type")
            yield Attachment(kind, block.path_of(kind))


def _messages(message: Fields) -> Iterator[Message]:
    role, blocks = message.choice("role", _ROLES), message.blocks("content")
    if role == "system":
        yield from _system(blocks)
    elif role == "assistant":
        yield _assistant(blocks)
    else:
        results = _of_type(blocks, "tool_result")
        yield from map(_result, results)
        rest = [block for block in blocks if block.get("type") != "tool_result"]
        if rest or not results:
            yield Message("user", _text(rest))


def _system(blocks: Sequence[Fields]) -> Iterator[Message]:
    texts = (_BILLING_LINE.sub("", _block_text(block)) for block in blocks)
    if text := "\n\n".join(filter(None, texts)):
        yield Message("system", text)


def _assistant(blocks: Sequence[Fields]) -> Message:
    """Signatures are not checked. Redacted thinking and hosted tools' blocks are left out."""
    calls = [
        ToolCall(
            block.text("id") or "",
            block.name(),
            json.dumps(block.get("input") or {}, ensure_ascii=False),
        )
        for block in _of_type(blocks, "tool_use")
    ]
    thinking = "".join(block.text("thinking") or "" for block in _of_type(blocks, "thinking"))
    text = "".join(_block_text(block) for block in _of_type(blocks, "text", "image"))
    return Message("assistant", text, reasoning=thinking or None, tool_calls=tuple(calls))


def _result(block: Fields) -> Message:
    text = _text(block.blocks("content"))
    call_id = block.text("tool_use_id")
    return Message("tool", f"Error: {text}" if block.flag("is_error") else text, call_id=call_id)


def _of_type(blocks: Sequence[Fields], *types: str) -> list[Fields]:
    return [block for block in blocks if block.get("type") in types]


def _text(blocks: Sequence[Fields]) -> str:
    return "\n\n".join(map(_block_text, blocks))


def _block_text(block: Fields) -> str:
    match block.required_text("type"):
        case "text":
            return block.required_text("text")
        case "tool_addition":
            return f"The tool {changed_name(block)} is available."
        case "tool_removal":
            return f"The tool {changed_name(block)} is no longer available."
        case "tool_reference":
            return f"The tool {block.required_text('tool_name')} is available."
        case "search_result":
            return _text(block.blocks("content"))
        case "document" if (source := block.object("source")).get("type") in _READABLE:
            return source.text("data") or _text(source.blocks("content"))
        case kind:
            return Attachment(kind, block.path).notice
