"""The grammar of arguments that stand in brackets."""

import json
from collections.abc import Mapping
from typing import Any

from magnitude.chat.grammar.rules import COLON, COMMA, Rules, TooComplexError, literal
from magnitude.chat.grammar.value_rules import Keys, Walk, repeats
from magnitude.chat.json_schema.types import Schema, choices_of, listed, properties_of
from magnitude.chat.syntax import Calls, to_json, to_quoted

_MAX_DEPTH = 64
_CONTAINERS = ("properties", "items", "prefixItems", "additionalProperties", "$defs", "definitions")
_JSON_STRING = r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/'
_PYTHON_STRING = r"/'([^'\\]|\\(?s:.))*'/"
_PYTHON_WORDS: Mapping[str, list[object]] = {"boolean": [True, False], "null": [None]}
_BARE_KEY = r"""/[^\s:=,{}()\[\]<"'\x{100000}-\x{10ffff}]+( [\w.-]+)*/"""
_UNWALKED = {"patternProperties", "propertyNames", "minProperties", "maxProperties"}


class Bracketed(Walk):
    """JSON, a family's quoting of it, or Python's keyword arguments."""

    def __init__(self, rules: Rules, root: Schema, calls: Calls) -> None:
        super().__init__(rules, root, calls)
        self._quote = calls.quote
        self._python = calls.syntax.pythonic
        self._plain = not (self._quote or self._python)
        self._compiles_all_of = self._plain
        self._comma = '","' if self._quote else f"/{COMMA}/"

    def arguments(self) -> str:
        if self._plain:
            return self.value(self._root)
        forms = (self._object(node, 0, keywords=self._python) for node in self._forms())
        return self._rules.rule(" | ".join(forms))

    def value(self, schema: Any, depth: int = 0) -> str:
        spelled, known = json.dumps(schema), self._rules.walked(self._root)
        if spelled in known:
            return known[spelled]
        try:
            if depth > _MAX_DEPTH:
                raise TooComplexError
            nodes = self._alternatives(schema)
        except TooComplexError:
            if self._plain:
                return self._json(schema)
            raise
        if self._plain and '"properties"' not in spelled and '"$ref"' not in spelled:
            return self._json(schema if isinstance(schema, Mapping) else {})
        known[spelled] = name = self._rules.reserve()
        self._rules.define(name, " | ".join(self._way(node, depth + 1) for node in nodes))
        return name

    def _way(self, node: Schema, depth: int) -> str:
        kind, choices = node.get("type"), choices_of(node)
        if kind == "object" and not choices:
            walked = not self._plain or (properties_of(node) and not _UNWALKED & node.keys())
            return self._object(node, depth) if walked else self._json(node)
        if kind == "array" and not choices:
            return self._array(node, depth)
        if self._quote and choices:
            return " | ".join(literal(to_quoted(value, self._quote)) for value in choices)
        if self._quote and kind == "string":
            quote, limits = literal(self._quote), self._limits(node) or "ANY"
            return self._rules.terminal(f"{quote} ({limits} & ~(ANY {quote} ANY)) {quote}")
        ways = [self._json({k: v for k, v in node.items() if k not in _CONTAINERS})]
        if self._python:
            words = choices or _PYTHON_WORDS.get(str(kind), [])
            ways += [literal(repr(word)) for word in words]
            if kind == "string" and not choices and not self._limits(node):
                ways.append(self._rules.terminal(_PYTHON_STRING))
        return " | ".join(ways)

    def _array(self, node: Schema, depth: int) -> str:
        if fixed := listed(node.get("prefixItems")):
            items = f" {self._comma} ".join(self.value(item, depth) for item in fixed)
            rest = node.get("items", True)
            if rest is not False and node.get("maxItems") != len(fixed):
                items += f" ({self._comma} {self.value(rest, depth)})*"
            return f'"[" {items} "]"'
        if node.get("maxItems") == 0:
            return '"[" "]"'
        item = self.value(node.get("items"), depth)
        items = f"{item} ({self._comma} {item}){repeats(node, 'minItems', 'maxItems', less=1)}"
        return f'"[" ({items}){"" if node.get("minItems") else "?"} "]"'

    def _object(self, node: Schema, depth: int, keywords: bool = False) -> str:
        rules, keys = self._rules, Keys(node)
        opening, closing = ('"("', '")"') if keywords else ('"{"', '"}"')
        colon = '"="' if keywords else '":"' if self._quote else f"/{COLON}/"
        bare = keywords or bool(self._quote)
        spell = (str,) if bare else (to_json, repr) if self._python else (to_json,)
        names = [" | ".join({literal(f(key)): 0 for f in spell}) for key in keys.members]
        member, after = rules.reserve(), rules.reserve()
        ways = []
        for index, (name, schema) in enumerate(zip(names, keys.members.values(), strict=True)):
            ways += keys.new(
                index, (f"{rules.rule(name)} {colon} {self.value(schema, depth)}", after)
            )
        others = keys.others is not False and not (bare and keys.members)
        if others:
            any_name = _BARE_KEY if bare else _JSON_STRING + f" | {_PYTHON_STRING}" * self._python
            name = f"({any_name}) & ~({' | '.join(names)})" if names else any_name
            ways.append(
                f"{rules.terminal(name)} {colon} {self.value(keys.others, depth)} {after}::_"
            )
        empty = [f"{opening} {closing}"] * (not keys.required)
        if not ways:
            return f"{opening} {closing}"
        rules.define_parametric(member, ways)
        more = f"{self._comma} {member}::_ {keys.if_more(others)}"
        rules.define_parametric(after, [more, f"{closing} {keys.if_complete}"])
        return rules.rule(" | ".join([f"{opening} {member}::0x0", *empty]))
