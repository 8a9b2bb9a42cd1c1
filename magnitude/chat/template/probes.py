"""The small conversations from which a chat template's habits are learned."""

from collections.abc import Mapping
from typing import Any

Turn = dict[str, Any]
"""A message as templates take it."""

SYSTEM, USER, TEXT, THOUGHT = "SystemProbe", "UserProbe", "ReplyProbe", "ThoughtProbe"
RESULT, DESCRIPTION = "ResultProbe", "ToolProbe"
NAMES = ("firstprobe", "otherprobe")
KEYS = ("keyone", "keytwo")
VALUES = ("ValueOne", "ValueTwo")
IDS = ("IdProbeAa", "IdProbeBb")
"""Mistral's templates take only ids of nine characters."""
ARGUMENTS: Mapping[str, Any] = dict(zip(KEYS, VALUES, strict=True))


def said(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def tool(name: str, properties: Mapping[str, Any], **more: Any) -> Turn:
    parameters = {"type": "object", "properties": properties, "required": [], **more}
    function = {"name": name, "description": DESCRIPTION, "parameters": parameters}
    return {"type": "function", "function": function}


ASK = said("user", USER)
TOOLS = [tool(name, {"text": {"type": "string", "description": "Text."}}) for name in NAMES]
