"""Reads the items of a Responses request's `input` as messages."""

import json
import reprlib
from collections.abc import Mapping, Sequence

from magnitude.chat.conversation import Message, Role, ToolCall
from magnitude.chat.messages.attachments import Attachment, refuse_unseen
from magnitude.chat.messages.custom_tools import freeform_arguments
from magnitude.chat.messages.reader import join_replies
from magnitude.server.params.fields import Fields
from magnitude.server.protocols.responses.tools import Toolbox

NOTHING_STORED = "needs stored responses, and none are: send the whole history in input"

_ROLES: Mapping[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
_HOSTED_CALLS = (
    *("web_search_call", "image_generation_call", "file_search_call", "code_interpreter_call"),
    *("mcp_list_tools", "mcp_call"),
)
"""A provider ran these within a reply, whose text says what came of them."""


def read_history(items: Sequence[Fields], toolbox: Toolbox, continues: bool) -> list[Message]:
    """The tools that the items declare are added to `toolbox`."""
    read = [(message, item) for item in items if (message := _message(item, toolbox))]
    turns = [(m.role, _attachments(item) if m.role == "user" else []) for m, item in read]
    refuse_unseen(turns, continues)
    return [*join_replies(message for message, _ in read)]


def _message(item: Fields, toolbox: Toolbox) -> Message | None:
    hosted = item.get("execution") == "server"
    match item.text("type") or "message":
        case "message":
            role = item.choice("role", _ROLES)
            return Message(role, _text(item, "content", "" if role == "assistant" else "\n\n"))
        case "agent_message":  # One of Codex's agents writes to another.
            return Message("user", _text(item, "content", "\n\n"))
        case "reasoning":
            if text := _text(item, "content", "") or _text(item, "summary", "\n\n"):
                return Message("assistant", reasoning=text)
        case "function_call":
            return _call(item, toolbox, item.text("arguments") or "{}")
        case "custom_tool_call":
            return _call(item, toolbox, freeform_arguments(item.text("input") or ""))
        case "function_call_output" | "custom_tool_call_output":
            return Message("tool", _text(item, "output", "\n\n"), call_id=item.text("call_id"))
        case "tool_search_call":
            if not hosted:
                return _call(item, toolbox, _json_text(item.get("arguments") or {}))
        case "tool_search_output":
            names = ", ".join(toolbox.add(item.objects("tools")))
            if not hosted:
                found = f"These tools can now be called: {names}" if names else "No tool was found."
                return Message("tool", found, call_id=item.text("call_id"))
        case "additional_tools":
            toolbox.add(item.objects("tools"))
        case "item_reference":
            raise item.error("id", NOTHING_STORED)
        case kind if kind not in (*_HOSTED_CALLS, "configuration_update"):
            raise item.error("type", f"is {reprlib.repr(kind)}, which is not supported")
    return None


def _call(item: Fields, toolbox: Toolbox, arguments: str) -> Message:
    call = ToolCall(item.text("call_id") or "", toolbox.flat_name(item), arguments)
    return Message("assistant", tool_calls=(call,))


def _json_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _text(item: Fields, name: str, separator: str) -> str:
    parts = map(_part, item.blocks(name))
    return separator.join(part if isinstance(part, str) else part.notice for part in parts)


def _attachments(item: Fields) -> list[Attachment]:
    return [part for part in map(_part, item.blocks("content")) if isinstance(part, Attachment)]


def _part(part: Fields) -> str | Attachment:
    kind = part.required_text("type")
    if kind.endswith("text"):
        return part.required_text("text")
    # Codex passes on what the model wrote to another agent, taking it to have been encrypted.
    if kind in ("refusal", "encrypted_content"):
        return part.required_text(kind)
    return Attachment(kind, part.path)
