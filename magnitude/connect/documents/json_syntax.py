"""JSON, with the comments and trailing commas that editors allow."""

import json
import re
from typing import Any

from attrs import frozen

from magnitude.connect.documents.document import Key

# An unclosed string or comment matches to the end, so that no character is scanned twice.
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENTS = re.compile(rf"{_STRING}|(//[^\r\n]*|/\*.*?\*/)|/\*.*", re.DOTALL)
_TRAILING_COMMAS = re.compile(rf"{_STRING}|[\[{{]\s*,|(,)(?=\s*[]}}])", re.DOTALL)
_GAP = re.compile(r"[\s,:]*")
_COMMA = re.compile(r"\s*,")
_INDENT = re.compile(r"[ \t]*")
_DECODER = json.JSONDecoder()


@frozen
class _Property:
    name: str
    start: int
    value: int
    end: int


class Json:
    name = "JSON"

    def load(self, text: str) -> Any:
        plain = _plain(text)
        return json.loads(plain) if plain.strip() else {}

    def put(self, text: str, key: Key, value: Any) -> str:
        if not _plain(text).strip():
            text += "\n{}\n" if text and not text.endswith("\n") else "{}\n"
        opening, members, closing = _object(text, key[:-1])
        outer = _indent(text, opening)
        first_indent = re.search(r'^([ \t]+)"', _plain(text), re.MULTILINE)
        step = first_indent[1] if first_indent else "  "
        one_line = bool(members) and "\n" not in text[opening:closing]
        inner = _indent(text, members[-1].start) if members else outer + step
        written = json.dumps(value, ensure_ascii=False, indent=None if one_line else step)
        written = written.replace("\n", "\n" + inner)
        for member in reversed(members):  # Of two with one name, readers take the last.
            if member.name == key[-1]:
                return text[: member.value] + written + text[member.end :]

        entry = f"{json.dumps(key[-1], ensure_ascii=False)}: {written}"
        entry = f" {entry}" if one_line else f"\n{inner}{entry}"
        if not members and "\n" not in text[opening:closing]:
            entry += "\n" + outer
        end = members[-1].end if members else opening + 1
        after_comments = len(text[:closing].rstrip())
        trailing = _COMMA.match(_blank(_COMMENTS, text), end)
        before, after = ("", ",") if trailing else ("," * bool(members), "")
        return (
            f"{text[:end]}{before}{text[end:after_comments]}{entry}{after}{text[after_comments:]}"
        )

    def remove(self, text: str, key: Key) -> str:
        _, members, _ = _object(text, key[:-1])
        index = [member.name for member in members].index(key[-1])
        member, bare = members[index], _blank(_COMMENTS, text)
        comma = _COMMA.match(bare, member.end)
        if not comma and index:
            comma = _COMMA.match(bare, members[index - 1].end)
        spans = [(comma.end() - 1, comma.end())] if comma else []
        start, end = member.start, member.end
        rest = text[end:].removeprefix(",").lstrip(" \t")
        line_break = re.search(r"\r?\n\Z", text[:start].rstrip(" \t"))
        if line_break and rest.startswith(("\n", "\r")):
            start = line_break.start()
        elif not line_break:
            start = len(text[:start].rstrip(" \t"))
        for left, right in sorted([*spans, (start, end)], reverse=True):
            text = text[:left] + text[right:]
        opening, members, closing = _object(text, key[:-1])
        return text if text[opening + 1 : closing].strip() else text[: opening + 1] + text[closing:]


def _blank(pattern: re.Pattern[str], text: str) -> str:
    """Turn a pattern's group into spaces, which keeps every position and line number."""
    return pattern.sub(lambda match: re.sub(".", " ", match[1]) if match[1] else match[0], text)


def _plain(text: str) -> str:
    return _blank(_TRAILING_COMMAS, _blank(_COMMENTS, text))


def _object(text: str, key: Key) -> tuple[int, list[_Property], int]:
    """The members of the object at `key`, between the positions of its braces."""
    plain = _plain(text)
    opening = plain.index("{")
    members, closing = _members(plain, opening)
    for name in key:
        opening = {member.name: member for member in members}[name].value
        members, closing = _members(plain, opening)
    return opening, members, closing


def _members(plain: str, opening: int) -> tuple[list[_Property], int]:
    members = []
    at = _skip(_GAP, plain, opening + 1)
    while plain[at] != "}":
        name, colon = _DECODER.raw_decode(plain, at)
        value = _skip(_GAP, plain, colon)
        members.append(_Property(name, at, value, _DECODER.raw_decode(plain, value)[1]))
        at = _skip(_GAP, plain, members[-1].end)
    return members, at


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _indent(text: str, at: int) -> str:
    line = text.rfind("\n", 0, at) + 1
    return text[line : _skip(_INDENT, text, line)]
