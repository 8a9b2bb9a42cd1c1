"""Shows all of a client's tools to the model as plain functions, and maps its calls back."""

from collections.abc import Iterator
from typing import Annotated, Literal

from attrs import frozen
from pydantic import Field

from magnitude.chat.conversation import Tool
from magnitude.chat.messages.custom_tools import freeform_tool
from magnitude.chat.messages.reader import Grammar, HostedTool, UnsupportedTool
from magnitude.server.params.conversation import SearchReference, ToolReference
from magnitude.utils.validation import BY_TYPE, Items, Name, Object, Payload

ToolType = Literal["function", "custom", "tool_search"]

_Key = tuple[str | None, str]
"""A namespace and a name."""
_SEARCH: _Key = ("", "tool_search")
"""The search tool has no name, and no other tool has this namespace."""


class _FlatFunction(Payload, types="function", default=True):
    name: Name
    description: str = ""
    parameters: Object = Field(default_factory=dict)
    strict: bool = False


class _Search(_FlatFunction, types="tool_search"):
    name: Name = "tool_search"
    execution: str = ""


class _FlatCustom(Payload, types="custom"):
    name: Name
    description: str = ""
    format: Grammar = Grammar()


_AnyTool = _FlatFunction | _Search | _FlatCustom | HostedTool | UnsupportedTool


class _Namespace(Payload, types="namespace"):
    name: Name
    tools: Items[Annotated[_AnyTool, BY_TYPE]] = ()


DeclaredTools = Items[Annotated[_Namespace | _AnyTool, BY_TYPE]]


@frozen
class ClientTool:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    type: ToolType = "function"


class Toolbox:
    """A request's tools by flat name. Names can hold any separator, so one is never split."""

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._targets: dict[str, ClientTool] = {}
        self._flat_names: dict[_Key, str] = {}

    @property
    def tools(self) -> list[Tool]:
        return list(self._tools.values())

    def add(self, declared: DeclaredTools) -> list[str]:
        """Adds tools, and returns their flat names. One that is declared again keeps its place."""
        return [self._add(namespace, kind, tool) for namespace, kind, tool in _callable(declared)]

    def flat_name(self, tool: ToolReference) -> str:
        """The model's name for a tool that a call in the history, or `tool_choice`, refers to."""
        key = _SEARCH if isinstance(tool, SearchReference) else (tool.namespace or None, tool.name)
        return self._flat_names.get(key) or _joined(*key)

    def target(self, flat_name: str) -> ClientTool:
        return self._targets.get(flat_name) or ClientTool(flat_name)

    def _add(self, namespace: str | None, kind: ToolType, tool: _FlatFunction | _FlatCustom) -> str:
        key = _SEARCH if kind == "tool_search" else (namespace, tool.name)
        if (flat := self._flat_names.get(key)) is None:
            flat = _joined(*key)
            if flat in self._targets:
                flat = f"{flat}_{len(self._tools)}"
            while flat in self._targets:
                flat += "_"
        self._targets[flat], self._flat_names[key] = ClientTool(key[1], namespace, kind), flat
        if isinstance(tool, _FlatCustom):
            self._tools[flat] = freeform_tool(flat, tool.description, tool.format.definition)
        else:
            self._tools[flat] = Tool(flat, tool.description, tool.parameters, tool.strict)
        return flat


def _callable(
    declared: DeclaredTools,
) -> Iterator[tuple[str | None, ToolType, _FlatFunction | _FlatCustom]]:
    for entry in declared:
        namespace = entry.name if isinstance(entry, _Namespace) else None
        for tool in entry.tools if isinstance(entry, _Namespace) else [entry]:
            if isinstance(tool, _Search):
                # The provider's own search has nothing to find: deferred tools are all shown.
                if tool.execution == "client":
                    yield None, "tool_search", tool
            elif isinstance(tool, _FlatFunction | _FlatCustom):
                yield namespace, "custom" if isinstance(tool, _FlatCustom) else "function", tool


def _joined(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
