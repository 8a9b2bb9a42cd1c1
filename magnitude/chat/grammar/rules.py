"""Writes a grammar in llguidance's dialect of Lark, and gives llguidance the model's vocabulary."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from llguidance import LLTokenizer, TokenizerWrapper

from magnitude.chat.json_schema.types import Schema
from magnitude.chat.syntax import Phrase, spelled_length
from magnitude.errors import RequestError
from magnitude.interfaces.architecture import ANY

if TYPE_CHECKING:
    from magnitude.checkpoint.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1_000_000
ANY_SPACE = r"/[ \t\r\n]*/"
SOME_SPACE = r"/[ \t\r\n]{1,4}/"
"""Bounded space: where nothing else is allowed, a model could write white space for ever."""
_ID = "/[A-Za-z0-9_.-]{1,64}/"
COMMA, COLON = ", ?", ": ?"
"""The spacings that templates write. With more freedom a replayed call would have other tokens."""
_SPACED = {"item_separator": COMMA, "key_separator": COLON, "whitespace_flexible": False}
# A marker has no UTF-8, so in a grammar it is characters of the last plane, as many as its spelling
# has. No other token may spell one of those, and only they start with this byte.
# A control character after it keeps a marker out of JSON's strings.
_IN_GRAMMAR = {
    code: chr(0x100000 + code) + ("\U00100000" * (length - 1) if length else "\x01")
    for code in range(0xD800, 0xE000)
    for length in [spelled_length(chr(code))]
}
_LAST_PLANE = 0xF4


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


def for_grammar(marked: str) -> str:
    return marked.translate(_IN_GRAMMAR)


def guidance_tokenizer(
    tokenizer: "Tokenizer", stops: Collection[int], markers: Mapping[int, str]
) -> LLTokenizer:
    vocabulary = _GuidanceVocabulary(tokenizer, stops, markers)
    return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.ends)


class _GuidanceVocabulary:
    bos_token_id = None

    def __init__(
        self, tokenizer: "Tokenizer", stops: Collection[int], markers: Mapping[int, str]
    ) -> None:
        self.ends = sorted(token for token in stops if token < tokenizer.size)
        if not self.ends:
            raise RequestError("the model has no token that ends a reply, so none can be enforced")
        self.eos_token_id = self.ends[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self.special_token_ids = [
            token
            for token, data in enumerate(self.tokens)
            if token in stops
            or (token not in markers and (tokenizer.is_special(token) or _LAST_PLANE in data))
        ]
        for token, marker in markers.items():
            self.tokens[token] = for_grammar(marker).encode()

    def __call__(self, data: bytes) -> list[int]:
        """llguidance would ask for the tokens of text that a grammar forces, but none does."""
        return []
