"""Writes a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from magnitude.chat.grammar.vocabulary import for_grammar
from magnitude.chat.json_schema.types import Schema
from magnitude.chat.syntax import Phrase
from magnitude.interfaces.architecture import ANY

MAX_GRAMMAR_CHARACTERS = 1_000_000
ANY_SPACE = r"/[ \t\r\n]*/"
SOME_SPACE = r"/[ \t\r\n]{1,4}/"
"""Where nothing else is allowed, a model could write white space for ever."""
_ID = "/[A-Za-z0-9_.-]{1,64}/"
COMMA, COLON = ", ?", ": ?"
"""The spacings that templates write. With more freedom a replayed call would have other tokens."""
_SPACED = {"item_separator": COMMA, "key_separator": COLON, "whitespace_flexible": False}


class TooComplexError(Exception):
    """The schema must be relaxed."""


def literal(text: str) -> str:
    spelled = json.dumps(for_grammar(text), ensure_ascii=False)
    return spelled.replace("\x7f", "\\u007f") if text else ""


def loosely(phrase: Phrase) -> str:
    """A phrase as the parser reads it, with any white space between its words."""
    return f" {ANY_SPACE} ".join(_ID if word == ANY else literal(word) for word in phrase.words)


class Rules:
    """A grammar being written. Each method gives the name of what it defines."""

    def __init__(self) -> None:
        self._lines = ["ANY: /(?s:.*)/"]
        self._names: dict[tuple[str, str], str] = {}
        self._walked: dict[int, dict[str, str]] = {}
        self._count = 0
        self._size = 0

    def text(self, start: str) -> str:
        # The model cuts fixed text into tokens in its own way, as it does without a grammar.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def walked(self, root: Schema) -> dict[str, str]:
        """The rules that parts of one schema already have, by their JSON."""
        return self._walked.setdefault(id(root), {})

    def reserve(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise TooComplexError
        self._lines.append(f"{name}: " + (body or '""'))

    def define_parametric(self, name: str, ways: Sequence[str]) -> None:
        self.define(f"{name}::_", " | ".join(ways))

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("terminal", body)

    def fixed(self, text: str) -> str:
        """Exactly a pattern's text. It gives no name if there is none."""
        return text and self.terminal(f" {_ID} ".join(map(literal, text.split(ANY))))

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
