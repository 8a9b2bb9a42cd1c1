"""TOML. tomlkit edits it, and the standard library's stricter reader checks the result.

To tomlkit, a comment above a table's header is the end of the table before. Whatever would part
such a comment from its header, or delete it, is done on lines instead.
"""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from magnitude.connect.documents.document import Key, nested

_HEADER = re.compile(r"^[ \t]*\[.*\n?", re.MULTILINE)


class Toml:
    name = "TOML"

    def load(self, text: str) -> Any:
        return tomllib.loads(text)

    def put(self, text: str, key: Key, value: Any) -> str:
        if key[-1] not in _at(self.load(text), key[:-1]):
            ended = text + "\n" * (text[-1:] not in ("", "\n"))
            addition = tomlkit.dumps(nested(key, value))
            if isinstance(value, dict):
                # This fails where the parent is written inline.
                if _read(appended := ended + "\n" * bool(text) + addition):
                    return appended
            elif len(key) == 1:
                end = _end_of_top_level(ended)
                return ended[:end] + addition + ended[end:]
        with _editing(text) as document:
            _at(document, key[:-1])[key[-1]] = value
        return document.as_string()

    def remove(self, text: str, key: Key) -> str:
        value = _at(self.load(text), key)
        for name in value if isinstance(value, dict) else ():
            text = self.remove(text, (*key, name))
        for header in _HEADER.finditer(text):
            if _read(header[0]) == nested(key, {}) and _is_header(text, header):
                before = text[: header.start()]
                return before.removesuffix("\n" * before.endswith("\n\n")) + text[header.end() :]
        if _at(self.load(text), key) is None:  # A table that only its entries implied.
            return text
        with _editing(text) as document:
            del _at(document, key[:-1])[key[-1]]
        return document.as_string()


@contextmanager
def _editing(text: str) -> Iterator[tomlkit.TOMLDocument]:
    try:
        yield tomlkit.parse(text)
    except TOMLKitError as error:
        raise ValueError(str(error)) from error


def _at(table: Any, key: Key) -> Any:
    for name in key:
        if name not in table:
            return None
        table = table[name]
    return table


def _read(text: str) -> dict[str, Any] | None:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return None


def _is_header(text: str, line: re.Match[str]) -> bool:
    """A line of a long array or string can start with a bracket too."""
    return _read(text[: line.start()]) is not None


def _end_of_top_level(text: str) -> int:
    """The place before the first table, the comments on its header and the gap above those."""
    first = next((line.start() for line in _HEADER.finditer(text) if _is_header(text, line)), None)
    if first is None:
        return len(text)
    lines = text[:first].splitlines(keepends=True)
    while lines and lines[-1].lstrip().startswith("#") and not lines[-1].startswith("#:schema"):
        lines.pop()
    while lines and lines[-1].isspace():
        lines.pop()
    return len("".join(lines))
