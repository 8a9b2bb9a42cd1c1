"""Reads YAML into attrs classes, finding every mistake with its line, and writes them back.

A field's type says how its text is read. YAML's own guesses, by which `no` is false and `1.10` is
1.1, play no part.
"""

import math
import re
from collections.abc import Callable, Mapping
from datetime import date
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

import attrs
import yaml

MAX_DEPTH = 16
MAX_VALUES = 200_000
"""The most values in a file, counted after aliases are expanded."""
T = TypeVar("T")
Place = tuple[str, ...]
_STRAYS = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "replace the non-breaking space on this line or the one before with a plain one",
    "```": "delete the Markdown fence, ```",
}
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@attrs.frozen
class Mistake:
    line: int
    place: Place
    """The keys that lead to it."""
    cause: str


class Unreadable(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.mistake = Mistake(line, (), cause)


def rule(holds: Callable[[Any], object], wanted: str) -> dict[str, Any]:
    """A field's metadata."""
    return {"rule": (holds, wanted)}


def compose(text: str) -> yaml.Node | None:
    try:
        depth = 0
        for event in yaml.parse(text, _LOADER):  # The composer recurses, in C.
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise Unreadable(line, f"nested more than {MAX_DEPTH} deep")
        return yaml.compose(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        # A space of the wrong kind is often noticed only a line later.
        near = "".join(text.split("\n")[max(line - 2, 0) : line])
        cause = "; ".join([*(hint for sign, hint in _STRAYS.items() if sign in near), cause])
        raise Unreadable(line, f"not valid YAML: {cause}") from error
    except yaml.YAMLError as error:
        odd = _CONTROL.search(text)
        line = text.count("\n", 0, odd.start() if odd else 0) + 1
        raise Unreadable(line, "not valid YAML: it holds a control character") from error


class Reader:
    def __init__(self) -> None:
        self.mistakes: list[Mistake] = []
        self.lines: dict[Place, int] = {}
        """The line of each key."""
        self._values = 0

    def fail(self, place: Place, cause: str, node: yaml.Node | None = None) -> None:
        line = node.start_mark.line + 1 if node else self.lines.get(place, 1)
        self.mistakes.append(Mistake(line, place, cause))

    def read(self, node: yaml.Node, kind: type[T], place: Place) -> T | None:
        """The node's value as `kind`, or None if it has a mistake."""
        before = len(self.mistakes)
        value = self._read(node, kind, place)
        return value if len(self.mistakes) == before else None

    def items(self, node: yaml.Node, place: Place) -> dict[str, yaml.Node]:
        """A key with nothing after it counts as absent."""
        found: dict[str, yaml.Node] = {}
        if not isinstance(node, yaml.MappingNode):
            self.fail(place, "must hold `key: value` pairs", node)
            return found
        self._count(node)
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                self.fail(place, "a key must be plain text", key)
            elif key.value in found:
                inner = (*place, key.value)
                self.fail(inner, f"is already on line {self.lines[inner]}", key)
            else:
                found[key.value] = value
                self.lines[*place, key.value] = key.start_mark.line + 1
        return found

    def unknown(self, place: Place, known: list[str]) -> None:
        similar = get_close_matches(place[-1][:80].lower(), known, n=1)
        advice = f"did you mean {similar[0]}?" if similar else f"the keys are {', '.join(known)}"
        self.fail(place, f"unknown key; {advice}")

    def _count(self, node: yaml.CollectionNode) -> None:
        self._values += len(node.value)
        if self._values > MAX_VALUES:
            raise Unreadable(node.start_mark.line + 1, f"holds more than {MAX_VALUES:,} values")

    def _read(self, node: yaml.Node, kind: Any, place: Place) -> Any:
        origin, arguments = get_origin(kind), get_args(kind)
        if origin is UnionType:
            return self._read(node, next(a for a in arguments if a is not NoneType), place)
        if origin is Mapping:
            items = self.items(node, place).items()
            return {key: self._read(value, arguments[1], (*place, key)) for key, value in items}
        if origin is tuple:
            if not isinstance(node, yaml.SequenceNode):
                return self.fail(place, "must be a list", node)
            self._count(node)
            places = {(*place, str(number)): item for number, item in enumerate(node.value, 1)}
            self.lines |= {inner: item.start_mark.line + 1 for inner, item in places.items()}
            return tuple(self._read(item, arguments[0], inner) for inner, item in places.items())
        if attrs.has(kind):
            return self._record(node, kind, place)
        parse, wanted = _SCALARS[kind]
        if not isinstance(node, yaml.ScalarNode):
            return self.fail(place, f"must be {wanted}", node)
        try:
            return parse(node.value.strip())
        except (ValueError, KeyError):
            return self.fail(place, f"must be {wanted}, not {node.value[:60]!r}", node)

    def _record(self, node: yaml.Node, kind: Any, place: Place) -> Any:
        before, fields = len(self.mistakes), attrs.fields_dict(kind)
        values: dict[str, Any] = {}
        for key, item in self.items(node, place).items():
            inner = (*place, key)
            if key not in fields:
                self.unknown(inner, list(fields))
            elif not is_empty(item):
                value = values[key] = self.read(item, cast(Any, fields[key].type), inner)
                holds, wanted = fields[key].metadata.get("rule", (None, ""))
                if holds and value is not None and not holds(value):
                    shown = f", not {item.value[:60]!r}" if isinstance(item.value, str) else ""
                    self.fail(inner, f"must be {wanted}{shown}")
        required = [name for name, field in fields.items() if field.default is attrs.NOTHING]
        absent = [name for name in required if name not in values]
        if absent and isinstance(node, yaml.MappingNode):
            self.fail(place, f"lacks {', '.join(absent)}")
        if len(self.mistakes) > before:
            return None
        try:
            return kind(**values)
        except ValueError as error:
            return self.fail(place, str(error))


def is_empty(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def plain(value: Any) -> Any:
    """An attrs value as lists and dicts, without the fields that have their default."""
    if attrs.has(type(value)):
        given = ((field, getattr(value, field.name)) for field in attrs.fields(type(value)))
        return {f.name: plain(item) for f, item in given if item != f.default and item != {}}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple) else value


def _text(text: str) -> str:
    text = " ".join(text.split())
    if not text or _CONTROL.search(text):
        raise ValueError
    return text


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}|[0-9]{1,3}(_[0-9]{3}){1,5}", text):
        raise ValueError
    return int(text)


def _number(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


def _switch(text: str) -> bool:
    return {"true": True, "yes": True, "false": False, "no": False}[text.lower()]


_SCALARS: dict[type, tuple[Callable[[str], object], str]] = {
    str: (_text, "printable text"),
    int: (_count, "a whole number such as 262144"),
    float: (_number, "a number such as 0.95"),
    bool: (_switch, "true or false"),
    date: (date.fromisoformat, "a date such as 2026-12-31"),
}
