"""Shows namespaced and freeform tools to the model as plain functions, and maps its calls back."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from attrs import frozen

from magnitude.chat.conversation import Tool
from magnitude.server.fields import Fields

_INPUT = "input"
_LONGEST_ESCAPE = len(r"\ud83c\udf0d")


@frozen
class Target:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    freeform: bool = False


class Toolbox:
    """Names can hold any separator, so a flat name is looked up and never split."""

    def __init__(self, declared: Sequence[Fields]) -> None:
        self.tools: list[Tool] = []
        self._targets: dict[str, Target] = {}
        self._flat_names: dict[tuple[str | None, str], str] = {}
        for namespace, tool in _callable(declared):
            target = Target(tool.name(), namespace, tool.get("type") == "custom")
            if (namespace, target.name) in self._flat_names:
                continue
            flat = _joined(namespace, target.name)
            if flat in self._targets:
                flat = f"{flat}_{len(self.tools)}"
            while flat in self._targets:
                flat += "_"
            self._targets[flat], self._flat_names[namespace, target.name] = target, flat
            self.tools.append(_freeform(flat, tool) if target.freeform else _function(flat, tool))

    def flat_name(self, reference: Fields) -> str:
        """Of the tool that a call in the history, or `tool_choice`, refers to."""
        key = reference.text("namespace") or None, reference.name()
        return self._flat_names.get(key) or _joined(*key)

    def target(self, flat_name: str) -> Target:
        return self._targets.get(flat_name) or Target(flat_name)


def freeform_arguments(text: str) -> str:
    return json.dumps({_INPUT: text}, ensure_ascii=False)


def freeform_input(arguments: str) -> str:
    """The text of a call, even one that was cut short or that misnames its one parameter."""
    # Codex drops an item that holds half of a surrogate pair.
    return _only_string(arguments).encode(errors="ignore").decode()


def _only_string(arguments: str) -> str:
    ends = range(len(arguments), max(0, len(arguments) - _LONGEST_ESCAPE), -1)
    for candidate in (arguments, arguments + "}", *(arguments[:end] + '"}' for end in ends)):
        with suppress(ValueError, RecursionError):
            match json.loads(candidate):
                case {"input": str(text)}:
                    return text
                case dict(other) if [*map(type, other.values())] == [str]:
                    return str(*other.values())
    return arguments


def _callable(declared: Sequence[Fields]) -> Iterator[tuple[str | None, Fields]]:
    """Tools that a provider would host, such as web search, are left out."""
    for entry in declared:
        grouped = entry.get("type") == "namespace"
        for tool in entry.objects("tools") if grouped else [entry]:
            if tool.get("type") in (None, "function", "custom"):
                yield entry.name() if grouped else None, tool


def _joined(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _function(name: str, tool: Fields) -> Tool:
    parameters = tool.object("parameters").values
    return Tool(name, tool.text("description") or "", parameters, tool.flag("strict"))


def _freeform(name: str, tool: Fields) -> Tool:
    description = "The tool's whole input, as plain text."
    if grammar := tool.object("format").text("definition"):
        description += f" It must follow this grammar:\n{grammar}"
    parameters = {
        "type": "object",
        "properties": {_INPUT: {"type": "string", "description": description}},
        "required": [_INPUT],
    }
    return Tool(name, tool.text("description") or "", parameters)
