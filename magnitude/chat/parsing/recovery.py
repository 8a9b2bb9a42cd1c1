"""Recovers calls that a model writes as some other JSON than its own, with a known tool's name."""

import json

from magnitude.chat.conversation import CallArguments, CallStart, Part
from magnitude.chat.parsing.json_arguments import (
    ANYTHING,
    LooseJson,
    UnfinishedError,
    stored_arguments,
)
from magnitude.chat.parsing.source import Reading, Source
from magnitude.chat.syntax import CallPhrases, Expectation, is_tag, phrase, to_json

_FENCE, _JSON_FENCE = phrase("```"), phrase("```json")
_DESCRIBING = tuple(
    phrase(f"{{{quote}{key}{quote}")
    for quote in "\"'"
    for key in ("name", "arguments", "parameters", "type", "function", "id")
)


class Recovery:
    def __init__(self, source: Source, expected: Expectation) -> None:
        self._source = source
        self._expected = expected
        self._tried_until = 0
        """What has failed once is not read again, which keeps the work linear."""

    def calls(self, syntax: CallPhrases | None, after_space: bool) -> Reading[list[Part]]:
        """Takes those that follow the first tag of `syntax`, or with None the untagged ones."""
        source, start = self._source, self._source.position
        if start < self._tried_until:
            return []
        found = yield from (self._in_tags(syntax, after_space) if syntax else self._bare())
        if not found:
            self._tried_until = source.position if syntax else 0
            source.position = start
        return found

    def _in_tags(self, syntax: CallPhrases, after_space: bool) -> Reading[list[Part]]:
        source, tag = self._source, phrase(syntax.start.lead + syntax.start.words[0])
        if not (yield from source.take(tag, after_space=after_space)):
            return []
        found = yield from self._json_calls(syntax)
        for ending in (syntax.after_arguments, syntax.closing) if found else ():
            source.pop((yield from source.past_any_of(ending))[0])
        return found

    def _bare(self) -> Reading[list[Part]]:
        """Untagged calls count as the whole reply, or if only the opening tag was forgotten."""
        source, ending = self._source, self._expected.syntaxes[0].after_arguments
        fenced = (yield from source.take(_JSON_FENCE, after_space=True)) or (
            yield from source.take(_FENCE, after_space=True)
        )
        if not (found := (yield from self._json_calls(None))):
            return []
        if fenced:
            yield from source.take(_FENCE, after_space=True)
        elif ending.words and is_tag(ending.words[-1]):
            end, closed = yield from source.past_any_of(ending)
            if closed:
                source.pop(end)
                return found
        return found if (yield from source.only_space_left()) and not source.cut_short else []

    def _json_calls(self, calls: CallPhrases | None) -> Reading[list[Part]]:
        """Calls written as one JSON object, or several in a row or in a list."""
        source, found = self._source, list[Part]()
        listed = yield from source.take(phrase("["), after_space=True)
        while True:
            ahead = yield from source.past_space()
            if found and (yield from source.peek(ahead)) in (",", ";"):
                ahead = yield from source.past_space(ahead + 1)
            for opening in _DESCRIBING:
                if (yield from source.find(opening, ahead)) is not None:
                    break
            else:
                closed = not listed or (yield from source.take(phrase("]"), after_space=True))
                return found if closed else []
            source.pop(ahead)
            pieces: list[str] = []
            reader = LooseJson(source, pieces.append, calls)
            try:
                yield from reader.members(ANYTHING)
            except UnfinishedError:
                return []
            call = self._as_call("".join(pieces) + "}")
            if reader.guessed or not call:
                return []
            found += call

    def _as_call(self, text: str) -> list[Part]:
        fields = {k: v for k, v in json.loads(text).items() if k not in ("type", "id")}
        if isinstance(fields.get("function"), dict) and len(fields) == 1:
            fields = fields["function"]
        name = fields.pop("name", None)
        arguments = fields.pop("arguments" if "arguments" in fields else "parameters", {})
        if isinstance(arguments, str):
            arguments = stored_arguments(arguments)
        known = isinstance(name, str) and name in self._expected.tools
        if not known or not isinstance(arguments, dict) or fields:
            return []
        return [CallStart(name), CallArguments(to_json(arguments))]
