"""Checks OpenAI-style messages and reduces them to the plain shape that every template reads."""

from collections.abc import Mapping

from magnitude.errors import RequestError

Message = dict[str, str]
"""`role` and `content`, and sometimes `name` and `reasoning_content`."""

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def read_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message", "messages")
    read = [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    # Many templates take one opening system message only. Later ones stay where they are.
    opening = next((i for i, message in enumerate(read) if message["role"] != "system"), len(read))
    if opening > 1:
        instructions = "\n\n".join(message["content"] for message in read[:opening])
        read[:opening] = [{"role": "system", "content": instructions}]
    return read


def _message(message: object, path: str) -> Message:
    if not isinstance(message, Mapping):
        raise RequestError(f"{path} must be an object with a role and content", path)
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{path}.role must be one of {', '.join(_ROLES)}", f"{path}.role")
    for key in ("tool_calls", "function_call"):
        if message.get(key):
            raise RequestError(f"{path}.{key} is not supported", f"{path}.{key}")
    read = {"role": _ROLES[role], "content": _content(message.get("content"), f"{path}.content")}
    for key, alias in (
        ("name", "name"),
        ("reasoning_content", "reasoning"),
        ("reasoning_content", "reasoning_content"),
    ):
        if message.get(alias) is not None:
            read[key] = _text(message[alias], f"{path}.{alias}")
    return read


def _content(content: object, path: str) -> str:
    if content is None:
        return ""
    if isinstance(content, str):
        return _text(content, path)
    if not isinstance(content, list | tuple):
        raise RequestError(f"{path} must be a string, a list of parts or null", path)
    return "".join(_part(part, f"{path}[{index}]") for index, part in enumerate(content))


def _part(part: object, path: str) -> str:
    if not isinstance(part, Mapping):
        raise RequestError(f"{path} must be an object with a type and text", path)
    kind = part.get("type")
    if kind not in ("text", "refusal"):
        raise RequestError(f'{path}.type must be "text": no other is supported', f"{path}.type")
    return _text(part.get(kind), f"{path}.{kind}")


def _text(text: object, path: str) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{path} must be a string", path)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{path} is not valid Unicode text", path) from None
    return text
