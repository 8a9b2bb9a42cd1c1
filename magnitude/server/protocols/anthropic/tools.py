"""Reads the tools of a Messages request, and the changes that its messages make to them."""

from collections.abc import Sequence

from magnitude.chat.conversation import Tool
from magnitude.chat.messages.reader import unsupported_tool
from magnitude.server.params.fields import Fields

CHANGES = ("tool_addition", "tool_removal")

_REFUSED = (
    # The client runs these, but only Anthropic's models know their schemas.
    *("bash_", "text_editor_", "computer_", "browser_", "memory_", "wait_"),
    # Anthropic would run these, and the answer would depend on it.
    *("code_execution_", "mcp_toolset"),
)
"""Prefixes of types. Any other is taken for a hosted tool, since Claude Code adds those unasked."""


def read_tools(declared: Sequence[Fields], changes: Sequence[Fields]) -> list[Tool]:
    known = {tool.name: tool for entry in declared if (tool := _tool(entry))}
    last_change = {}
    for change in changes:
        last_change[changed_name(change)] = change.get("type")
        definition = change.object("tool").object("definition")
        if definition.values and (tool := _tool(definition)):
            known[tool.name] = tool
    return [tool for name, tool in known.items() if last_change.get(name) != "tool_removal"]


def changed_name(change: Fields) -> str:
    return change.object("tool").unwrapped("definition").name()


def _tool(tool: Fields) -> Tool | None:
    kind = tool.text("type") or "custom"
    if kind in ("custom", "function") or tool.get("input_schema") is not None:
        schema = tool.object("input_schema").values
        return Tool(tool.name(), tool.text("description") or "", schema, tool.flag("strict"))
    if kind.startswith(_REFUSED):
        raise unsupported_tool(kind, tool.path)
    return None
