"""Rewrites a call's arguments as one JSON object while they are generated."""

import json
from contextlib import suppress
from typing import Any

from magnitude.chat.schema import MAX_NESTING, Shape, plain_json
from magnitude.chat.source import Reading, Sink, Source
from magnitude.chat.syntax import SPACE, Calls, Parameter, phrase, to_json

_ESCAPES = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))
_ANYTHING = Shape({})


class UnfinishedError(Exception):
    """The text ended where closing the object would pass a part off as the whole."""


def read_arguments(
    source: Source, calls: Calls, shape: Shape, sink: Sink, exact: bool
) -> Reading[None]:
    """`exact` says that a grammar shaped the text, so nothing in it is a slip to make up for."""
    if calls.parameters:
        yield from _Parameters(source, calls, sink, exact).object(shape)
    else:
        yield from LooseJson(source, sink, calls).object(shape)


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
            next(LooseJson(source, pieces.append).object(_ANYTHING), None)
            return dict(plain_json(json.loads("".join(pieces)), "arguments"))
    return {"arguments": text} if text.strip() else {}


def _escaping(sink: Sink) -> Sink:
    return lambda text: sink(to_json(text)[1:-1])


class LooseJson:
    """Reads JSON, a family's quoting of it, and common slips such as a missing brace or escape."""

    def __init__(self, source: Source, sink: Sink, calls: Calls | None = None) -> None:
        self._source = source
        self._sink = sink
        self._quote = calls.syntax.quote if calls else None
        closing = calls.after_arguments.words if calls else ()
        self._closing_tag = next((word for word in closing if word.startswith("<")), None)

    def object(self, shape: Shape, depth: int = 1) -> Reading[None]:
        source, separator = self._source, ""
        self._sink(source.pop())
        while (yield from self._has_more("}")):
            key = yield from self._key()
            self._sink(f"{separator}{to_json(key)}: ")
            separator = ", "
            if (yield from source.skip_space()) in (":", "="):
                source.pop()
            yield from self._value(shape.member(key), depth)
        self._sink("}")

    def _array(self, shape: Shape, depth: int) -> Reading[None]:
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
        return character not in ("", "}", "]") and not (yield from self._at_closing_tag())

    def _at_closing_tag(self, ahead: int = 0) -> Reading[bool]:
        tag = self._closing_tag
        return tag is not None and (yield from self._source.sees(tag, ahead))

    def _key(self) -> Reading[str]:
        if not (quote := (yield from self._opening_quote())):
            return (yield from self._bare(":=,}]"))
        pieces: list[str] = []
        yield from self._string(quote, pieces.append)
        return "".join(pieces)

    def _value(self, shape: Shape, depth: int) -> Reading[None]:
        character = yield from self._source.skip_space()
        if character in ("{", "[") and depth < MAX_NESTING:
            yield from (self.object if character == "{" else self._array)(shape, depth + 1)
        elif not (quote := (yield from self._opening_quote())):
            text = (yield from self._bare(",}]")) or "null"
            if self._source.cut_short and not (yield from self._source.peek()):
                raise UnfinishedError
            wants_text = "string" in shape.kinds and text != "null"
            self._sink((shape if wants_text else _ANYTHING).convert(text))
        elif shape.kinds and "string" not in shape.kinds:
            pieces: list[str] = []
            yield from self._string(quote, pieces.append)
            self._sink(shape.convert("".join(pieces)))
        else:
            self._sink('"')
            yield from self._string(quote, _escaping(self._sink))
            self._sink('"')

    def _bare(self, stops: str) -> Reading[str]:
        source = self._source
        text = yield from source.read(stops + "<")
        while (yield from source.peek()) == "<" and not (yield from self._at_closing_tag()):
            text += source.pop()
            text += yield from source.read(stops + "<")
        return text.strip(SPACE)

    def _opening_quote(self) -> Reading[str | None]:
        for quote in (self._quote, '"', "'"):
            if quote and (yield from self._source.sees(quote)):
                return self._source.pop(len(quote))
        return None

    def _string(self, quote: str, sink: Sink) -> Reading[None]:
        source, raw = self._source, quote == self._quote
        while character := (yield from source.stream(quote[0] + ("" if raw else "\\"), sink)):
            if character == "\\":
                sink((yield from self._escape(quote)))
            elif (yield from source.sees(quote)) and (raw or (yield from self._quote_closes())):
                source.pop(len(quote))
                return
            else:
                sink(source.pop())
        raise UnfinishedError

    def _quote_closes(self) -> Reading[bool]:
        """A quote in the middle of words is one that the model forgot to escape."""
        ahead = yield from self._source.past_space(1)
        following = yield from self._source.peek(ahead)
        return following in ",:=}]" or (yield from self._at_closing_tag(ahead))

    def _escape(self, quote: str) -> Reading[str]:
        source = self._source
        if (unit := (yield from self._code_unit())) is not None:
            source.pop(6)
            if 0xD800 <= unit < 0xDC00 <= (low := (yield from self._code_unit()) or 0) < 0xE000:
                source.pop(6)
                return chr(0x10000 + (unit - 0xD800) * 0x400 + low - 0xDC00)
            return "\ufffd" if 0xD800 <= unit < 0xE000 else chr(unit)
        letter = yield from source.peek(1)
        if letter != quote and letter not in _ESCAPES:
            return source.pop()
        source.pop(2)
        return _ESCAPES.get(letter, letter)

    def _code_unit(self) -> Reading[int | None]:
        if not (yield from self._source.sees("\\u")):
            return None
        digits = ""
        for ahead in range(2, 6):
            digit = yield from self._source.peek(ahead)
            if not digit or digit not in "0123456789abcdefABCDEF":
                return None
            digits += digit
        return int(digits, 16)


class _Parameters:
    """Reads arguments that each have their own tags."""

    def __init__(self, source: Source, calls: Calls, sink: Sink, exact: bool) -> None:
        self._source = source
        self._calls = calls
        self._sink = sink
        self._exact = exact
        self._call_end = phrase("".join(calls.after_arguments.words[:1]))

    def object(self, shape: Shape) -> Reading[None]:
        source, separator = self._source, ""
        self._sink("{")
        while head := (yield from self._head()):
            key, parameter = head
            self._sink(f"{separator}{to_json(key)}: ")
            separator = ", "
            yield from self._value(parameter, shape.member(key))
        if source.cut_short and not (yield from self._at_call_end()):
            raise UnfinishedError
        self._sink("}")

    def _at_call_end(self) -> Reading[bool]:
        ahead = yield from self._source.past_space()
        return (yield from self._source.find(self._call_end, ahead)) is not None

    def _head(self) -> Reading[tuple[str, Parameter] | None]:
        source = self._source
        if (yield from self._at_call_end()):
            return None
        with source.keeping() as start:
            for parameter in self._calls.parameters:
                if (yield from source.take(parameter.before_key, after_space=True)):
                    key = yield from source.read(parameter.after_key.text[0] + "\n")
                    if (yield from source.take(parameter.after_key)):
                        return key, parameter
                source.position = start
        return None

    def _value(self, parameter: Parameter, shape: Shape) -> Reading[None]:
        parameters = self._calls.parameters
        said_text = len(parameters) > 1 and parameter is parameters[0]
        if said_text:
            is_text = "string" in shape.kinds or not shape.kinds
        else:
            is_text = shape.kinds - {"null"} == {"string"} and not (
                "null" in shape.kinds and (yield from self._at_null(parameter))
            )
        if is_text:
            self._sink('"')
            yield from self._text(parameter, _escaping(self._sink))
            self._sink('"')
            return
        pieces: list[str] = []
        yield from self._text(parameter, pieces.append)
        text = "".join(pieces)
        self._sink((shape if said_text or "string" in shape.kinds else _ANYTHING).convert(text))

    def _at_null(self, parameter: Parameter) -> Reading[bool]:
        for word in ("null", "None"):
            if (yield from self._source.sees(word)):
                return (yield from self._source.find(parameter.closing, len(word))) is not None
        return False

    def _text(self, parameter: Parameter, sink: Sink) -> Reading[None]:
        source, closing = self._source, parameter.closing
        stops = closing.lead[:1] + closing.words[0][0] + self._call_end.text[:1]
        while (yield from source.stream(stops, sink)):
            if (end := (yield from self._end_of_value(parameter))) is not None:
                source.pop(end)
                return
            sink(source.pop())
        raise UnfinishedError

    def _end_of_value(self, parameter: Parameter) -> Reading[int | None]:
        """Values are not escaped, so a closing tag counts only before something that may follow."""
        source = self._source
        if (end := (yield from source.find(parameter.closing))) is not None:
            ahead = yield from source.past_space(end)
            last = phrase("".join(self._calls.after_arguments.words[-1:]))
            for following in (parameter.before_key, self._call_end, last):
                if (yield from source.find(following, ahead, or_start=True)) is not None:
                    return end
        elif not self._exact:
            # The model may close the call, and its reply, without closing the value.
            framing = yield from source.shared(parameter.closing.lead)
            whole = phrase(self._calls.after_arguments.text + self._calls.closing.text)
            end = yield from source.find(whole, framing)
            if end is not None and (yield from source.only_space_left(end)):
                return None if source.cut_short else framing
        return None
