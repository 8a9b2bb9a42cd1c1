"""Rules of llguidance's Lark dialect for the values that a JSON schema allows.

llguidance compiles JSON itself. Syntaxes with unescaped strings need the schema walked here.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from magnitude.chat.schema import Schema, choices_of, listed, properties_of, referent, types_of
from magnitude.chat.syntax import SPACE, Calls, Parameter, to_json, to_quoted

MAX_GRAMMAR_CHARACTERS = 1_000_000
MAX_PROPERTIES = 256
_MAX_DEPTH = 64
_EVERY_TYPE = ("string", "number", "boolean", "null", "array", "object")
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# The spacing that templates write, so that a replayed call has the tokens that were generated.
_SPACED = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


class TooComplexError(Exception):
    """The schema must be relaxed."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


class Rules:
    """A grammar being written. Each method gives the name of what it defines."""

    def __init__(self) -> None:
        self._lines = ["ANY: /(?s:.*)/"]
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._size = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise TooComplexError
        self._lines.append(f"{name}: " + (body or '""'))

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("terminal", body)

    def shortest(self, body: str) -> str:
        """A terminal that ends as soon as it can."""
        return self._named("lazy", self.terminal(body))

    def json(self, schema: Schema, spacing: Mapping[str, Any] = _SPACED) -> str:
        options = {"lenient": True, "coerce_one_of": True, **spacing}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self.reserve().upper() if kind == "terminal" else self.reserve()
            self.define(f"{name}[lazy]" if kind == "lazy" else name, body)
            self._names[kind, body] = name
        return self._names[kind, body]


def arguments_rule(rules: Rules, calls: Calls, schema: Schema) -> str:
    if calls.parameters:
        return _Tagged(rules, schema).arguments(calls.parameters)
    if calls.syntax.quote:
        return _Quoted(rules, schema, calls.syntax.quote).object(schema, 0)
    return rules.json(schema)


class _Walk:
    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules = rules
        self._root = root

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
                if not inner or (key == "allOf" and len(inner) > 1):
                    raise TooComplexError
                rest = {name: value for name, value in node.items() if name != key}
                pending += [rest | part if isinstance(part, dict) else rest for part in inner]
            elif choices_of(node):
                found.append(node)
            else:
                found += [{**node, "type": kind} for kind in types_of(node) or _EVERY_TYPE]
        raise TooComplexError

    def _members(self, node: Schema) -> list[tuple[str, object, bool]]:
        """Each one's key, its schema and whether it is required."""
        required = [key for key in listed(node.get("required")) if isinstance(key, str)]
        members = {**properties_of(node)}
        members |= {key: {} for key in required if key not in members}
        if len(members) > MAX_PROPERTIES:
            raise TooComplexError
        return [(key, s, key in required) for key, s in members.items() if s is not False]

    def _string(self, node: Schema, opening: str, closing: str) -> str:
        """Unescaped text with the closing delimiter after it, which it therefore cannot hold."""
        tag, limits = literal(closing.strip(SPACE)), []
        if "minLength" in node or "maxLength" in node:
            limits.append(f"/(?s:.){_repeats(node, 'minLength', 'maxLength')}/")
        if isinstance(pattern := node.get("pattern"), str):
            before = "" if pattern.startswith("^") else "ANY"
            anchored = pattern.endswith("$") and not pattern.endswith("\\$")
            inner = regex_to_lark(pattern.removeprefix("^")[: -1 if anchored else None], "dw")
            limits.append(f"({before} /({inner})/ {'' if anchored else 'ANY'})")
        if not limits:
            rest = literal(closing[len(closing.rstrip(SPACE)) :])
            return f"{literal(opening)} {self._rules.shortest(f'ANY {tag}')} {rest}"
        body = " & ".join([*limits, f"~(ANY {tag} ANY)"])
        return self._rules.terminal(f"{literal(opening)} ({body}) {literal(closing)}")


class _Tagged(_Walk):
    def arguments(self, parameters: Sequence[Parameter]) -> str:
        forms = [node for node in self._alternatives(self._root) if node.get("type") == "object"]
        if not forms:
            raise TooComplexError
        rules = self._rules
        return rules.rule(" | ".join(rules.rule(self._form(node, parameters)) for node in forms))

    def _form(self, node: Schema, parameters: Sequence[Parameter]) -> str:
        if members := self._members(node):
            return " ".join(
                self._argument(parameters, key, schema) + ("" if required else "?")
                for key, schema, required in members
            )
        others = node.get("additionalProperties", True)
        return "" if others is False else f"{self._argument(parameters, None, others)}*"

    def _argument(self, parameters: Sequence[Parameter], key: str | None, schema: object) -> str:
        text, other = parameters[0], parameters[-1]
        nodes = self._alternatives(schema)
        strings = [n for n in nodes if n.get("type") == "string" and not choices_of(n)]
        values = [value for node in nodes for value in choices_of(node)]
        ways = [
            f"{self._head(text, key)} {self._string(n, '', text.closing.text)}" for n in strings
        ]
        for value in values:
            parameter, spelled = (
                (text, value) if isinstance(value, str) else (other, to_json(value))
            )
            ways.append(f"{self._head(parameter, key)} {literal(spelled + parameter.closing.text)}")
        # Where one form serves for every type, free text already spells the other values.
        free = text is other and any(
            not n.keys() & {"pattern", "minLength", "maxLength"} for n in strings
        )
        rest = [node for node in nodes if node not in strings and not choices_of(node)]
        if free:
            ways = [f"{self._head(text, key)} {self._string({}, '', text.closing.text)}"]
        elif rest:
            spelled = self._rules.json(self._standing_alone({"anyOf": rest}))
            ways.append(f"{self._head(other, key)} {spelled} {literal(other.closing.text)}")
        return self._rules.rule(" | ".join(ways))

    def _head(self, parameter: Parameter, key: str | None) -> str:
        before, after = parameter.before_key.text, parameter.after_key.text
        if key is not None:
            return literal(before + key + after)
        return self._rules.terminal(f'{literal(before)} /[^<>"\\n]+/ {literal(after)}')

    def _standing_alone(self, part: Schema) -> Schema:
        """A part of the schema that brings along what it refers to."""
        if '"$ref": "#' not in json.dumps(part):
            return part
        text = json.dumps({**part, "$defs": {"root": self._root}})
        return dict(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root')))


class _Quoted(_Walk):
    def __init__(self, rules: Rules, root: Schema, quote: str) -> None:
        super().__init__(rules, root)
        self._quote = quote
        self._known: dict[str, str] = {}

    def object(self, schema: Schema, depth: int) -> str:
        forms = [node for node in self._alternatives(schema) if node.get("type") == "object"]
        if not forms:
            raise TooComplexError
        return self._rules.rule(" | ".join(self._object(node, depth) for node in forms))

    def _value(self, schema: Any, depth: int) -> str:
        if depth > _MAX_DEPTH:
            raise TooComplexError
        if (key := json.dumps(schema)) not in self._known:
            self._known[key] = name = self._rules.reserve()
            ways = [self._way(node, depth + 1) for node in self._alternatives(schema)]
            self._rules.define(name, " | ".join(ways))
        return self._known[key]

    def _way(self, node: Schema, depth: int) -> str:
        if choices := choices_of(node):
            return " | ".join(literal(to_quoted(value, self._quote)) for value in choices)
        if node["type"] == "string":
            return self._string(node, self._quote, self._quote)
        if node["type"] == "object":
            return self._object(node, depth)
        if node["type"] == "array":
            return self._array(node, depth)
        return self._rules.json({k: node[k] for k in ("type", *_NUMBER_KEYWORDS) if k in node})

    def _array(self, node: Schema, depth: int) -> str:
        if fixed := listed(node.get("prefixItems")):
            return '"[" ' + ' "," '.join(self._value(item, depth) for item in fixed) + ' "]"'
        if node.get("maxItems") == 0:
            return '"[" "]"'
        item = self._value(node.get("items"), depth)
        items = f'{item} ("," {item}){_repeats(node, "minItems", "maxItems", less=1)}'
        return f'"[" ({items}){"" if node.get("minItems") else "?"} "]"'

    def _object(self, node: Schema, depth: int) -> str:
        rules, members = self._rules, self._members(node)
        if not members:
            if (others := node.get("additionalProperties")) is False:
                return '"{" "}"'
            key = rules.terminal("""/[^\\s:=,{}\\[\\]<"']+:/""")
            member = f"{key} {self._value(others, depth)}"
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # From the last member back: what may come if none was written yet, and if one was.
        first = later = rules.rule("")
        members.sort(key=lambda member: member[0].lower())
        for key, schema, required in reversed(members):
            member = f"{literal(key + ':')} {self._value(schema, depth)} {later}"
            first = rules.rule(member if required else f"{member} | {first}")
            later = rules.rule(f'"," {member}' if required else f'"," {member} | {later}')
        return f'"{{" {first} "}}"'


def _repeats(node: Schema, least: str, most: str, less: int = 0) -> str:
    low, high = node.get(least, 0), node.get(most)
    if not isinstance(low, int) or not isinstance(high, int | None):
        raise TooComplexError
    return f"{{{max(low - less, 0)},{'' if high is None else high - less}}}"
