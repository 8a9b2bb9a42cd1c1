"""Shows all of a client's tools to the model as plain functions, and maps its calls back."""

from collections.abc import Iterator, Sequence
from typing import Literal

from attrs import frozen

from magnitude.chat.conversation import Tool
from magnitude.chat.messages.custom_tools import freeform_tool
from magnitude.chat.messages.reader import HOSTED_TOOLS, unsupported_tool
from magnitude.server.params.fields import Fields

ToolType = Literal["function", "custom", "tool_search"]

_Key = tuple[str | None, str]
"""A namespace and a name."""
_SEARCH: _Key = ("", "tool_search")
"""The search tool has no name, and no other tool has this namespace."""


@frozen
class Target:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    type: ToolType = "function"


class Toolbox:
    """Names can hold any separator, so a flat name is looked up and never split."""

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._targets: dict[str, Target] = {}
        self._flat_names: dict[_Key, str] = {}

    @property
    def tools(self) -> list[Tool]:
        return list(self._tools.values())

    def add(self, declared: Sequence[Fields]) -> list[str]:
        """Returns their flat names. A tool that is declared again is updated in its place."""
        return [self._add(namespace, kind, tool) for namespace, kind, tool in _callable(declared)]

    def flat_name(self, reference: Fields) -> str:
        """Of the tool that a call in the history, or `tool_choice`, refers to."""
        if reference.get("type") in ("tool_search", "tool_search_call"):
            key = _SEARCH
        else:
            key = reference.text("namespace") or None, reference.name()
        return self._flat_names.get(key) or _joined(*key)

    def target(self, flat_name: str) -> Target:
        return self._targets.get(flat_name) or Target(flat_name)

    def _add(self, namespace: str | None, kind: ToolType, tool: Fields) -> str:
        key = _SEARCH if kind == "tool_search" else (namespace, tool.name())
        if (flat := self._flat_names.get(key)) is None:
            flat = _joined(*key)
            if flat in self._targets:
                flat = f"{flat}_{len(self._tools)}"
            while flat in self._targets:
                flat += "_"
        self._targets[flat], self._flat_names[key] = Target(key[1], namespace, kind), flat
        about = tool.text("description") or ""
        if kind == "custom":
            self._tools[flat] = freeform_tool(flat, about, tool.object("format").text("definition"))
        else:
            schema = tool.object("parameters").values
            self._tools[flat] = Tool(flat, about, schema, tool.flag("strict"))
        return flat


def _callable(declared: Sequence[Fields]) -> Iterator[tuple[str | None, ToolType, Fields]]:
    for entry in declared:
        namespace = entry.name() if entry.get("type") == "namespace" else None
        for tool in entry.objects("tools") if namespace else [entry]:
            match tool.text("type") or "function":
                case "function":
                    yield namespace, "function", tool
                case "custom":
                    yield namespace, "custom", tool
                case "tool_search":
                    # The provider's own search has nothing to find: deferred tools are all shown.
                    if tool.text("execution") == "client":
                        yield None, "tool_search", tool
                case kind if not kind.startswith(HOSTED_TOOLS):
                    raise unsupported_tool(kind, tool.path)


def _joined(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
