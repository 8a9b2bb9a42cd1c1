"""Shows a tool whose input is free text, OpenAI's `custom`, as a function with one string."""

import json
from contextlib import suppress
from typing import Any

from magnitude.chat.conversation import Tool

_INPUT = "input"


def freeform_tool(name: str, description: str, grammar: str | None) -> Tool:
    about = "The tool's whole input, as plain text."
    if grammar:
        about += f" It must follow this grammar:\n{grammar}"
    parameters = {
        "type": "object",
        "properties": {_INPUT: {"type": "string", "description": about}},
        "required": [_INPUT],
    }
    return Tool(name, description, parameters)


def freeform_arguments(text: str) -> str:
    return json.dumps({_INPUT: text}, ensure_ascii=False)


def freeform_input(arguments: str) -> str | None:
    """The text of a call, even one that misnames its one parameter.

    It is None for an unfinished call: unlike JSON, half of a text does not show that it is half.
    """
    match finished_arguments(arguments):
        case None:
            return None
        case {"input": str(text)}:
            pass
        case dict(other) if [*map(type, other.values())] == [str]:
            (text,) = other.values()
        case _:
            text = arguments
    # Codex drops an item that holds half of a surrogate pair.
    return text.encode(errors="ignore").decode()


def finished_arguments(arguments: str) -> dict[str, Any] | None:
    """The object that a call's arguments spell, or None if they were cut short."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(arguments), dict):
            return value
    return None
