"""Checks OpenAI-style messages and tools, and reads them into a conversation's terms."""

import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from magnitude.chat.conversation import Conversation, Message, Role, Tool, ToolCall
from magnitude.chat.messages.attachments import Attachment, refuse_unseen
from magnitude.chat.messages.custom_tools import freeform_arguments, freeform_tool
from magnitude.errors import RequestError

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
HOSTED_TOOLS = ("web_search", "image_generation")
"""How the types begin of tools that a provider would run, and that agents send unasked."""


def unsupported_tool(kind: str, path: str) -> RequestError:
    return RequestError(
        f"{path}.type is {reprlib.repr(kind)}, which is not supported: "
        "declare the tool as a function, with a schema, and run it in the client",
        f"{path}.type",
    )


def join_replies(messages: Iterable[Message]) -> Iterator[Message]:
    """For protocols in which one reply may come back as its reasoning, its text and each call."""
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


def read_conversation(
    messages: object, *, tools: object, tool_choice: Any, schema: object, thinking: object
) -> Conversation:
    """From the arguments of `Engine.chat`."""
    if tool_choice not in ("auto", "none", "required"):
        raise RequestError("tool_choice must be auto, none or required", "tool_choice")
    if thinking is not None and not isinstance(thinking, bool):
        raise RequestError("thinking must be True, False or None", "thinking")
    return Conversation(
        messages=read_messages(messages),
        tools=read_tools(tools),
        tool_choice=tool_choice,
        answer_schema=None if schema is None else _object(schema, "schema"),
        thinking=thinking,
    )


def read_messages(messages: object, continues: bool = False) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message", "messages")
    read = [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    refuse_unseen([(message.role, attached) for message, attached in read], continues)
    return [message for message, _ in read]


def read_tools(tools: object) -> list[Tool]:
    read = []
    for index, entry in enumerate(_list(tools, "tools")):
        tool = _object(entry, path := f"tools[{index}]")
        match _optional_text(tool, "type", path) or "function":
            case "function":
                read.append(_tool(tool.get("function"), f"{path}.function"))
            case "custom":
                read.append(_custom_tool(tool.get("custom"), f"{path}.custom"))
            case kind if not kind.startswith(HOSTED_TOOLS):
                raise unsupported_tool(kind, path)
    return read


def _custom_tool(given: object, path: str) -> Tool:
    custom = _object(given, path)
    format = _object(custom.get("format") or {}, f"{path}.format")
    grammar = _object(format.get("grammar") or format, f"{path}.format.grammar")
    return freeform_tool(
        _name(custom, path),
        _optional_text(custom, "description", path) or "",
        _optional_text(grammar, "definition", f"{path}.format.grammar"),
    )


def _tool(given: object, path: str) -> Tool:
    function = _object(given, path)
    parameters = function.get("parameters")
    return Tool(
        _name(function, path),
        _optional_text(function, "description", path) or "",
        {} if parameters is None else _object(parameters, f"{path}.parameters"),
        strict=function.get("strict") is True,
    )


def _message(given: object, path: str) -> tuple[Message, list[Attachment]]:
    message = _object(given, path)
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{path}.role must be one of {', '.join(_ROLES)}", f"{path}.role")
    calls = [
        _call(call, f"{path}.tool_calls[{index}]")
        for index, call in enumerate(_list(message.get("tool_calls"), f"{path}.tool_calls"))
    ]
    if not calls and message.get("function_call"):
        calls = [_function("", message["function_call"], f"{path}.function_call")]
    if message.get("tools"):
        raise RequestError(f"{path}.tools is not supported: send them in tools", f"{path}.tools")
    parts, thought = _content(message.get("content"), f"{path}.content")
    if message.get("images"):  # Ollama's clients put pictures beside the content.
        parts.append(Attachment("image", f"{path}.images"))
    read = Message(
        _ROLES[role],
        _joined(parts),
        reasoning=_optional_text(message, "reasoning_content", path)
        or _optional_text(message, "reasoning", path)
        or thought
        or None,
        tool_calls=tuple(calls),
        call_id=_optional_text(message, "tool_call_id", path),
        name=_optional_text(message, "name", path),
    )
    return read, [part for part in parts if isinstance(part, Attachment)]


def _call(given: object, path: str) -> ToolCall:
    call = _object(given, path)
    call_id = _optional_text(call, "id", path) or ""
    if call.get("type") == "custom":
        custom = _object(call.get("custom"), path := f"{path}.custom")
        arguments = freeform_arguments(_optional_text(custom, "input", path) or "")
        return ToolCall(call_id, _text(custom.get("name"), f"{path}.name"), arguments)
    return _function(call_id, call.get("function"), f"{path}.function")


def _function(call_id: str, given: object, path: str) -> ToolCall:
    function = _object(given, path)
    arguments = function.get("arguments")
    if isinstance(arguments, Mapping):
        try:
            arguments = json.dumps(dict(arguments), ensure_ascii=False)
        except (TypeError, ValueError, RecursionError):
            raise RequestError(f"{path}.arguments must be JSON", f"{path}.arguments") from None
    text = "{}" if arguments is None else _text(arguments, f"{path}.arguments")
    return ToolCall(call_id, _text(function.get("name"), f"{path}.name"), text)


def _content(content: object, path: str) -> tuple[list[str | Attachment], str]:
    """What is said or attached, and any reasoning among its parts."""
    if content is None:
        return [], ""
    if isinstance(content, str):
        return [_text(content, path)], ""
    if not isinstance(content, list | tuple):
        raise RequestError(f"{path} must be a string, a list of parts or null", path)
    parts = [_part(part, f"{path}[{index}]") for index, part in enumerate(content)]
    return [said for said, _ in parts], "".join(thought for _, thought in parts)


def _part(given: object, path: str) -> tuple[str | Attachment, str]:
    part = _object(given, path)
    kind = _text(part.get("type"), f"{path}.type")
    if kind in ("thinking", "reasoning", "redacted_thinking"):
        key = kind if kind in part else "text"
        return "", _joined(_content(part.get(key), f"{path}.{key}")[0])
    if kind == "refusal":
        return _text(part.get("refusal"), f"{path}.refusal"), ""
    if kind in ("text", "input_text", "output_text"):
        return _text(part.get("text"), f"{path}.text"), ""
    return Attachment(kind, path), ""


def _joined(parts: Iterable[str | Attachment]) -> str:
    return "".join(part if isinstance(part, str) else part.notice for part in parts)


def _name(function: Mapping[str, Any], path: str) -> str:
    if name := _text(function.get("name"), f"{path}.name"):
        return name
    raise RequestError(f"{path}.name must not be empty", f"{path}.name")


def _object(value: object, path: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise RequestError(f"{path} must be an object", path)
    return value


def _list(value: object, path: str) -> Sequence[object]:
    if value is not None and not isinstance(value, list | tuple):
        raise RequestError(f"{path} must be a list", path)
    return value or ()


def _optional_text(holder: Mapping[str, Any], key: str, path: str) -> str | None:
    return None if holder.get(key) is None else _text(holder[key], f"{path}.{key}")


def _text(text: object, path: str) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{path} must be a string", path)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{path} is not valid Unicode text", path) from None
    return text
