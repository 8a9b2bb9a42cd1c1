"""Reads the body of POST /v1/messages."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from attrs import evolve

from magnitude.chat.conversation import Conversation, Message, Role, Tool, ToolCall
from magnitude.chat.messages import join_replies, omitted
from magnitude.server.anthropic.reply import MessageReply
from magnitude.server.decoding import read_decoding
from magnitude.server.fields import Fields
from magnitude.server.reply import Reply
from magnitude.server.service import ChatRequest

_ROLES: Mapping[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
_MODES: Mapping[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
# Claude Code's first line differs between conversations, so they would share no prefix.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


def read_message(body: Fields) -> tuple[ChatRequest, Reply]:
    decoding = read_decoding(body, most_choices=1, stop_field="stop_sequences")
    return ChatRequest(read_conversation(body), decoding), MessageReply(body)


def read_conversation(body: Fields) -> Conversation:
    history = [*join_replies(m for given in body.objects("messages") for m in _messages(given))]
    if not history:
        raise body.error("messages", "must be a list of at least one message")
    last, output = history[-1], body.object("output_config")
    conversation = Conversation(
        messages=[*_system(body.blocks("system")), *history],
        # The other types are tools that Anthropic hosts, or whose schemas only its models know.
        tools=[_tool(t) for t in body.objects("tools") if t.get("type") in (None, "custom")],
        answer_schema=_schema(output.object("format"), body.object("output_format")),
        thinking=body.object("thinking").text("type") not in (None, "disabled"),
        effort=output.text("effort"),
        continues_reply=last.role == "assistant" and not last.tool_calls,
    )
    if not (choice := body.object("tool_choice")).values:
        return conversation
    return evolve(
        conversation,
        tool_choice=choice.choice("type", _MODES),
        callable_tools=[choice.name()] if choice.get("type") == "tool" else None,
        parallel_calls=not choice.flag("disable_parallel_tool_use"),
    )


def _tool(tool: Fields) -> Tool:
    schema = tool.object("input_schema").values
    return Tool(tool.name(), tool.text("description") or "", schema, tool.flag("strict"))


def _schema(*formats: Fields) -> Mapping[str, Any] | None:
    return next((format.object("schema").values for format in formats if format.values), None)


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
        case "image":
            return omitted("image")
        case "tool_reference":
            return f"The tool {block.required_text('tool_name')} is available."
        case "search_result":
            return _text(block.blocks("content"))
        case "document" if (source := block.object("source")).get("type") in ("text", "content"):
            return source.text("data") or _text(source.blocks("content"))
        case _:
            return omitted("file")
