"""Rules of llguidance's Lark dialect for the values that a JSON schema allows.

llguidance compiles JSON itself, but only with an object's keys in the schema's order, so a model
that has passed one can never write it. A call's objects are therefore walked here.
"""

import json
import re
from collections.abc import Mapping

from llguidance import regex_to_lark

from magnitude.chat.grammar.rules import Rules, TooComplexError
from magnitude.chat.json_schema.types import (
    Schema,
    choices_of,
    listed,
    properties_of,
    referent,
    types_of,
)
from magnitude.chat.syntax import Calls

MAX_PROPERTIES = 256
_EVERY_TYPE = ("string", "number", "boolean", "null", "array", "object")
TRACKED_KEYS = 64
"""A rule's parameter has this many bits."""


class Keys:
    """The members of an object, in any order. A rule's parameter has a bit for each one written."""

    def __init__(self, node: Schema) -> None:
        required = [key for key in listed(node.get("required")) if isinstance(key, str)]
        properties = properties_of(node)
        members = {key: properties.get(key, {}) for key in (*required, *properties)}
        self.members = {key: schema for key, schema in members.items() if schema is not False}
        if len(self.members) > MAX_PROPERTIES:
            raise TooComplexError
        self.required = min(len(self.members.keys() & required), TRACKED_KEYS)
        self.others = node.get("additionalProperties", True)

    def new(self, index: int, *ways: tuple[str, str]) -> list[str]:
        """Ways to write a member that has not been written, each with the rule that follows it."""
        tracked = index < TRACKED_KEYS
        state, condition = (
            (f"set_bit({index})", f"%if bit_clear({index})") if tracked else ("_", "")
        )
        return [f"{way} {then and f'{then}::{state}'} {condition}" for way, then in ways]

    @property
    def if_complete(self) -> str:
        return f"%if is_ones([0:{self.required}])" if self.required else ""

    def if_more(self, others: bool) -> str:
        unlimited = others or len(self.members) > TRACKED_KEYS
        return "" if unlimited else f"%if not(is_ones([0:{len(self.members)}]))"


class Walk:
    def __init__(self, rules: Rules, root: Schema, calls: Calls) -> None:
        self._rules = rules
        self._root = root
        self._calls = calls
        self._compiles_all_of = False

    def _forms(self) -> list[Schema]:
        forms = [node for node in self._alternatives(self._root) if node.get("type") == "object"]
        if not forms:
            raise TooComplexError
        return forms

    def _alternatives(self, schema: object) -> list[Schema]:
        """Each has one type, or lists its values."""
        found: list[Schema] = []
        pending = [schema]
        for _ in range(MAX_PROPERTIES):
            if not pending:
                return found
            node = pending.pop(0)
            node = node if isinstance(node, Mapping) else {}
            key = next((key for key in ("$ref", "anyOf", "oneOf", "allOf") if key in node), None)
            if key:
                inner = [referent(self._root, node)] if key == "$ref" else listed(node[key])
                if key == "allOf" and len(inner) > 1 and not self._compiles_all_of:
                    inner = inner[:1]  # The other parts are checked afterwards.
                if not inner or (key == "allOf" and len(inner) > 1):
                    raise TooComplexError
                rest = {name: value for name, value in node.items() if name != key}
                pending += [rest | part if isinstance(part, dict) else rest for part in inner]
            elif choices_of(node):
                found.append(node)
            else:
                found += [{**node, "type": kind} for kind in types_of(node) or _EVERY_TYPE]
        raise TooComplexError

    def _limits(self, node: Schema) -> str:
        """Of a string that is written unescaped."""
        limits = []
        if "minLength" in node or "maxLength" in node:
            limits.append(f"/(?s:.){repeats(node, 'minLength', 'maxLength')}/")
        if isinstance(pattern := node.get("pattern"), str):
            limits.append(f"({' | '.join(map(_searching, _branches(pattern)))})")
        return " & ".join(limits)

    def _json(self, part: Schema) -> str:
        """For a part of the schema, which must bring along what it refers to."""
        if '"$ref": "#' in json.dumps(part):
            text = json.dumps({**part, "$defs": {"root": self._root}})
            part = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._rules.json(part)


def _branches(pattern: str) -> list[str]:
    """Each alternative of a whole regex has its own anchors."""
    branches, depth = [""], 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append("")
        else:
            branches[-1] += piece
    return branches


def _searching(pattern: str) -> str:
    before = "" if pattern.startswith("^") else "ANY"
    anchored = pattern.endswith("$") and not pattern.endswith("\\$")
    inner = regex_to_lark(pattern.removeprefix("^")[: -1 if anchored else None], "dw")
    return f"({before} /({inner})/ {'' if anchored else 'ANY'})"


def repeats(node: Schema, least: str, most: str, less: int = 0) -> str:
    low, high = node.get(least, 0), node.get(most)
    if not isinstance(low, int) or not isinstance(high, int | None):
        raise TooComplexError
    return f"{{{max(low - less, 0)},{'' if high is None else high - less}}}"
