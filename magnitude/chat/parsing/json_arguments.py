"""Rewrites arguments in JSON, or in something like it, as one JSON object while they come."""

import json
from contextlib import suppress
from typing import Any

from magnitude.chat.json_schema.types import MAX_NESTING, ValueSchema, plain_json
from magnitude.chat.parsing.source import Reading, Sink, Source
from magnitude.chat.syntax import SPACE, CallPhrases, is_tag, to_json

_ESCAPES = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))
_CODE_DIGITS = {"u": 4, "x": 2, "U": 8}
_HEX = "0123456789abcdefABCDEF"
_CLOSERS = {"{": "}", "(": ")", "[": "]"}
NULLS = ("null", "None")
ANYTHING = ValueSchema({})


class UnfinishedError(Exception):
    """Closing the object could pass a part of it off as the whole, or a guess as what was meant."""


def stored_arguments(text: str) -> dict[str, Any]:
    """The arguments of a call in the history. Broken ones give as much as can be read."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text), dict):
            return dict(plain_json(arguments, "arguments"))
    for ending in ("", '"') if text.lstrip().startswith("{") else ():
        source = Source()
        source.add(text.strip().rstrip("\\") + ending)
        source.complete = True
        pieces: list[str] = []
        with suppress(UnfinishedError, ValueError):
            next(LooseJson(source, pieces.append).members(ANYTHING), None)
            return dict(plain_json(json.loads("".join(pieces) + "}"), "arguments"))
    return {"arguments": text} if text.strip() else {}


def escaping(sink: Sink) -> Sink:
    return lambda text: sink(to_json(text)[1:-1])


class LooseJson:
    """Reads JSON, a family's quoting of it, Python's keyword arguments, and common slips such as a
    missing brace or escape."""

    def __init__(self, source: Source, sink: Sink, calls: CallPhrases | None = None) -> None:
        self.guessed = False
        """Whether a quote was taken for one that the model forgot to escape."""
        self._source = source
        self._sink = sink
        self._quote = calls.quote if calls else None
        closing = (*calls.after_arguments.words, *calls.closing.words) if calls else ()
        self._closing_tag = next(filter(is_tag, closing), None)
        self._parenthesis = ""

    def members(self, shape: ValueSchema, depth: int = 1) -> Reading[None]:
        """An object without its closing brace, which says that it is whole."""
        source, keys, separator = self._source, set[str](), ""
        bracket = _CLOSERS[source.pop()]
        self._parenthesis += bracket.strip("}")
        self._sink("{")
        while (yield from self._has_more(bracket)):
            key = yield from self._key()
            following = yield from source.skip_space()
            if key in keys or following not in (":", "=", ""):
                raise UnfinishedError
            keys.add(key)
            source.pop(len(following))
            if shape.omits_null(key) and (yield from self._take_null()):
                continue
            self._sink(f"{separator}{to_json(key)}: ")
            separator = ", "
            yield from self._value(shape.member(key), depth)

    def _take_null(self) -> Reading[bool]:
        source = self._source
        yield from source.skip_space()
        for word in NULLS:
            if (yield from source.sees(word)):
                following = yield from source.peek((yield from source.past_space(len(word))))
                if following and following in ",})":
                    return bool(source.pop(len(word)))
        return False

    def _array(self, shape: ValueSchema, depth: int) -> Reading[None]:
        self._sink(self._source.pop())
        index = 0
        while (yield from self._has_more("]")):
            self._sink(", " if index else "")
            yield from self._value(shape.item(index), depth)
            index += 1
        self._sink("]")

    def _has_more(self, bracket: str) -> Reading[bool]:
        source = self._source
        while (character := (yield from source.skip_space())) == ",":
            source.pop()
        if not character and source.cut_short:
            raise UnfinishedError
        if character == bracket:
            source.pop()
        return character not in "}]" + self._parenthesis and not (yield from self._at_closing_tag())

    def _at_closing_tag(self, ahead: int = 0) -> Reading[bool]:
        tag = self._closing_tag
        return tag is not None and (yield from self._source.sees(tag, ahead))

    def _key(self) -> Reading[str]:
        if not (quote := (yield from self._opening_quote())):
            return (yield from self._bare(":=,}]"))
        pieces: list[str] = []
        yield from self._string(quote, pieces.append, ":=")
        return "".join(pieces)

    def _value(self, shape: ValueSchema, depth: int) -> Reading[None]:
        character = yield from self._source.skip_space()
        if character in ("{", "[") and depth >= MAX_NESTING:
            raise UnfinishedError
        if character == "[":
            yield from self._array(shape, depth + 1)
        elif character == "{":
            yield from self.members(shape, depth + 1)
            self._sink("}")
        elif not (quote := (yield from self._opening_quote())):
            text = yield from self._bare(",}]")
            if (self._source.cut_short or not text) and not (yield from self._source.peek()):
                raise UnfinishedError
            wants_text = "string" in shape.kinds and text not in ("", *NULLS)
            self._sink((shape if wants_text else ANYTHING).convert(text or "null"))
        elif shape.kinds and "string" not in shape.kinds:
            pieces: list[str] = []
            yield from self._string(quote, pieces.append, ",}]")
            self._sink(shape.convert("".join(pieces)))
        else:
            self._sink('"')
            yield from self._string(quote, escaping(self._sink), ",}]")
            self._sink('"')

    def _bare(self, stops: str) -> Reading[str]:
        source, tag = self._source, (self._closing_tag or "")[:1]
        start, stops = source.position, stops + self._parenthesis + tag
        yield from source.read(stops)
        while tag and (yield from source.peek()) == tag and not (yield from self._at_closing_tag()):
            source.pop()
            yield from source.read(stops)
        return source.since(start).strip(SPACE)

    def _opening_quote(self) -> Reading[str | None]:
        for quote in (self._quote, '"', "'"):
            if quote and (yield from self._source.sees(quote)):
                return self._source.pop(len(quote))
        return None

    def _string(self, quote: str, sink: Sink, followers: str) -> Reading[None]:
        source, raw = self._source, quote == self._quote
        start, unescaped = source.position, None
        while character := (yield from source.stream(quote[0] + ("" if raw else "\\"), sink)):
            if character == "\\":
                # `\b` is a regex's or a path's, if the model wrote other backslashes unescaped.
                if (yield from source.peek(1)) in ("b", "f"):
                    if unescaped is None:
                        unescaped = yield from self._has_stray_backslash(start, quote)
                    if unescaped:
                        sink(source.pop(2))
                        continue
                sink((yield from self._escape(quote)))
            elif (yield from source.sees(quote)) and (yield from self._closes(quote, followers)):
                source.pop(len(quote))
                return
            else:
                sink(source.pop())
        raise UnfinishedError

    def _has_stray_backslash(self, start: int, quote: str) -> Reading[bool]:
        source = self._source
        ahead = start - source.position
        while (character := (yield from source.peek(ahead))) not in ("", quote):
            if character == "\\":
                ahead += 1
                letter, digit = (yield from source.peek(ahead)), (yield from source.peek(ahead + 1))
                if not (letter in (*_ESCAPES, "'") or (letter in _CODE_DIGITS and digit in _HEX)):
                    return True
            ahead += 1
        return False

    def _closes(self, quote: str, followers: str) -> Reading[bool]:
        """A quote in the middle of words is one that the model forgot to escape."""
        ahead = yield from self._source.past_space(len(quote))
        if (yield from self._source.peek(ahead)) in followers + self._parenthesis:
            return True
        if (yield from self._at_closing_tag(ahead)):
            return True
        if self._source.text[self._source.position + ahead] == quote and ahead > len(quote):
            # A key after a forgotten comma cannot be told from more of the string.
            end = yield from self._source.past_name(ahead + 1)
            if (yield from self._source.sees(f"{quote}:", end)):
                raise UnfinishedError
        self.guessed = True
        return False

    def _escape(self, quote: str) -> Reading[str]:
        source = self._source
        # Python's strings have two more escapes, which in JSON are a regex's or a path's.
        python = quote == "'" or self._parenthesis
        if (code := (yield from self._code("uxU" if python else "u"))) is not None:
            if 0xD800 <= code < 0xDC00:
                start = source.position
                if 0xDC00 <= (low := (yield from self._code("u")) or 0) < 0xE000:
                    return chr(0x10000 + (code - 0xD800) * 0x400 + low - 0xDC00)
                source.position = start
            return "\ufffd" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)
        letter = yield from source.peek(1)
        if letter not in _ESCAPES and letter != quote and not (python and letter == "'"):
            return source.pop()
        source.pop(2)
        return _ESCAPES.get(letter, letter)

    def _code(self, letters: str) -> Reading[int | None]:
        """Takes an escape that gives a character's number, or takes nothing."""
        source = self._source
        if (yield from source.peek()) != "\\" or (yield from source.peek(1)) not in tuple(letters):
            return None
        end = 2 + _CODE_DIGITS[(yield from source.peek(1))]
        for ahead in range(2, end):
            digit = yield from source.peek(ahead)
            if not digit or digit not in _HEX:
                return None
        return int(source.pop(end)[2:], 16)
