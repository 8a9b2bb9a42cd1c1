"""Reads the body of POST /v1/responses."""

from collections.abc import Iterator, Mapping, Sequence

from magnitude.chat.conversation import Conversation, Message, Role, ToolCall
from magnitude.chat.messages import join_replies, omitted
from magnitude.server.decoding import read_decoding, refuse
from magnitude.server.fields import Fields
from magnitude.server.openai.options import answer_schema, with_thinking, with_tool_choice
from magnitude.server.reply import Reply
from magnitude.server.responses.reply import ResponseReply
from magnitude.server.responses.tools import Toolbox, freeform_arguments
from magnitude.server.service import ChatRequest

_ROLES: Mapping[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
_NOTHING_STORED = "needs stored responses, and none are: send the whole history in input"


def read_response(body: Fields) -> tuple[ChatRequest, Reply]:
    for name in ("previous_response_id", "conversation", "prompt"):
        if body.get(name):
            raise body.error(name, _NOTHING_STORED)
    refuse(body, {"background": [False], "top_logprobs": [0]})
    if isinstance(body.get("input"), str):
        items = [Fields({"role": "user", "content": body.get("input")})]
    else:
        items = body.objects("input")
    more_tools = [item for item in items if item.get("type") == "additional_tools"]
    toolbox = Toolbox([tool for holder in (body, *more_tools) for tool in holder.objects("tools")])
    instructions = body.text("instructions")
    # Codex probes with no input at all.
    history = [*join_replies(_messages(items, toolbox))] or [Message("user")]
    conversation = Conversation(
        messages=[Message("system", instructions), *history] if instructions else history,
        tools=toolbox.tools,
        answer_schema=answer_schema(body.object("text").object("format")),
    )
    conversation = with_thinking(with_tool_choice(conversation, body, toolbox.flat_name), body)
    request = ChatRequest(conversation, read_decoding(body, most_choices=1))
    return request, ResponseReply(body, toolbox)


def _messages(items: Sequence[Fields], toolbox: Toolbox) -> Iterator[Message]:
    """Items of other types, such as a hosted tool's calls, are left out."""
    for item in items:
        match item.text("type") or "message":
            case "message":
                role = item.choice("role", _ROLES)
                yield Message(role, _text(item, "content", "" if role == "assistant" else "\n\n"))
            case "reasoning":
                text = _text(item, "content", "") or _text(item, "summary", "\n\n")
                if text:
                    yield Message("assistant", reasoning=text)
            case "function_call":
                yield _call(item, toolbox, item.text("arguments") or "{}")
            case "custom_tool_call":
                yield _call(item, toolbox, freeform_arguments(item.text("input") or ""))
            case "function_call_output" | "custom_tool_call_output":
                yield Message("tool", _text(item, "output", "\n\n"), call_id=item.text("call_id"))
            case "item_reference":
                raise item.error("id", _NOTHING_STORED)


def _call(item: Fields, toolbox: Toolbox, arguments: str) -> Message:
    call = ToolCall(item.text("call_id") or "", toolbox.flat_name(item), arguments)
    return Message("assistant", tool_calls=(call,))


def _text(item: Fields, name: str, separator: str) -> str:
    return separator.join(map(_part, item.blocks(name)))


def _part(part: Fields) -> str:
    kind = part.required_text("type")
    if kind.endswith("text"):
        return part.required_text("text")
    if kind == "refusal":
        return part.required_text("refusal")
    return omitted(next((name for name in ("image", "audio") if name in kind), "file"))
