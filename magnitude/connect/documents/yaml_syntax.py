"""YAML, spliced at the positions that the parser reports.

Libraries that load and dump it again keep most comments, but change indentation and quoting, and
drop the comments that follow a removed key.
"""

import json
import re
import sys
from typing import Any

import yaml

from magnitude.connect.documents.document import Key

MAX_VALUES = 200_000
"""Aliases let a few lines stand for more values than memory holds."""

_COMMA = re.compile(r"\s*,[ \t]*")


class Yaml:
    name = "YAML"

    def load(self, text: str) -> Any:
        try:
            _check_size(yaml.compose(text, yaml.SafeLoader))
            data = yaml.safe_load(text)
        except yaml.MarkedYAMLError as error:
            where = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
            raise ValueError(f"{error.problem}{where}") from None
        except yaml.YAMLError as error:
            raise ValueError(str(error)) from None
        return {} if data is None else data

    def put(self, text: str, key: Key, value: Any) -> str:
        if not isinstance(_compose(text), yaml.MappingNode):
            return _insert_lines(text, len(text), _block(key[-1], value, 0))
        parent = _mapping(text, key[:-1])
        name, old = _entry(parent, key[-1]) or (None, None)
        if parent.flow_style:
            if old:
                return _splice(text, old.start_mark.index, old.end_mark.index, _flow(value))
            at = parent.end_mark.index - 1
            comma = ", " if parent.value and not text[:at].rstrip().endswith(",") else ""
            return _splice(text, at, at, f"{comma}{_flow(key[-1])}: {_flow(value)}")
        column = parent.value[0][0].start_mark.column
        if not (name and old):
            return _insert_lines(text, _end(text, parent), _block(key[-1], value, column))
        colon, end = text.index(":", name.end_mark.index) + 1, _end(text, old)
        if value and isinstance(value, dict):
            below = "".join(_block(*entry, column + 2) for entry in value.items())
            return _insert_lines(_splice(text, colon, end, ""), colon, below)
        return _splice(text, colon, end, " " + _flow(value))

    def remove(self, text: str, key: Key) -> str:
        parent = _mapping(text, key[:-1])
        name, value = _existing(parent, key[-1])
        start, end = name.start_mark.index, _end(text, value)
        if parent.flow_style:
            if comma := _COMMA.match(text, end):
                return _splice(text, start, comma.end(), "")
            return text[:start].rstrip(" ").removesuffix(",") + text[end:]
        text = _splice(text, start - name.start_mark.column, _next_line(text, end), "")
        if len(parent.value) == 1 and key[:-1]:  # Or the parent would become null.
            return self.put(text, key[:-1], {})
        return text


class _AsWritten(yaml.SafeLoader):
    """Gives an alias its own position, instead of its anchor's node."""

    def compose_node(self: Any, parent: Any, index: Any) -> Any:
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        alias = self.get_event()
        return yaml.ScalarNode("alias", None, alias.start_mark, alias.end_mark)


def _compose(text: str) -> Any:
    return yaml.compose(text, _AsWritten)


def _check_size(root: Any) -> None:
    waiting, count = [root], 0
    while waiting:
        node = waiting.pop()
        inside = node.value if isinstance(node, yaml.CollectionNode) else ()
        waiting += [entry[1] if isinstance(entry, tuple) else entry for entry in inside]
        if (count := count + len(inside)) > MAX_VALUES:
            raise ValueError(f"its aliases expand to more than {MAX_VALUES:,} values")


def _entry(mapping: Any, name: str) -> tuple[Any, Any] | None:
    return next((entry for entry in reversed(mapping.value) if entry[0].value == name), None)


def _existing(mapping: Any, name: str) -> tuple[Any, Any]:
    if entry := _entry(mapping, name):
        return entry
    raise KeyError(name)  # It was merged in from elsewhere.


def _mapping(text: str, key: Key) -> Any:
    node = _compose(text)
    for name in key:
        node = _existing(node, name)[1]
        if not isinstance(node, yaml.MappingNode):
            raise KeyError(name)  # It is an alias.
    return node


def _end(text: str, node: Any) -> int:
    """Where a node's own text stops. A block's end mark lies past the comments that follow it."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end(text, last[1] if isinstance(last, tuple) else last)
    return len(text[: node.end_mark.index].rstrip())


def _next_line(text: str, at: int) -> int:
    return text.find("\n", at) + 1 or len(text)


def _insert_lines(text: str, after: int, lines: str) -> str:
    at = _next_line(text, after)
    return _splice(text, at, at, "\n" * (text[at - 1 : at] not in ("", "\n")) + lines)


def _splice(text: str, start: int, end: int, new: str) -> str:
    return text[:start] + new + text[end:]


def _dump(value: Any, *, flow: bool) -> str:
    return yaml.safe_dump(
        value, default_flow_style=flow, sort_keys=False, allow_unicode=True, width=sys.maxsize
    )


def _block(name: str, value: Any, column: int) -> str:
    lines = _dump({name: value}, flow=False).removesuffix("\n").split("\n")
    return "".join(f"{' ' * column}{line}\n" for line in lines)


def _flow(value: Any) -> str:
    if isinstance(value, str) and "\n" in value:
        return json.dumps(value, ensure_ascii=False)
    return _dump([value], flow=True).strip()[1:-1]
