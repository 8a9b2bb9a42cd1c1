"""What editing means, whatever the syntax."""

import re
from collections.abc import Callable
from typing import Any, Final, Protocol

from magnitude.errors import MagnitudeError

Key = tuple[str, ...]
"""The names that lead from the top of a file to one value."""

ABSENT: Final = object()
_BOM = "\ufeff"


class Syntax(Protocol):
    """Text comes without a byte order mark. Faults in it raise `ValueError`."""

    @property
    def name(self) -> str: ...

    def load(self, text: str) -> Any: ...

    def put(self, text: str, key: Key, value: Any) -> str:
        """The key's parent is a table that exists."""

    def remove(self, text: str, key: Key) -> str:
        """The key exists."""


class Document:
    """A settings file. Each edit is read back, and refused if it changes more than its own key."""

    def __init__(self, source: str, syntax: Syntax, text: str) -> None:
        self._source = source
        self._syntax = syntax
        self._bom = _BOM if text.startswith(_BOM) else ""
        newlines = set(re.findall(r"\r\n?|\n", text))
        self._newline = newlines.pop() if len(newlines) == 1 else "\n"  # A mixture stays as it is.
        self._text = text.removeprefix(_BOM).replace(self._newline, "\n")
        try:
            self._data = syntax.load(self._text)
        except ValueError as error:
            raise MagnitudeError(f"{source} is not valid {syntax.name}: {error}") from None
        except RecursionError:
            raise MagnitudeError(f"{source} is nested too deeply") from None
        if not isinstance(self._data, dict):
            raise MagnitudeError(f"{source} must hold a table of named settings")

    @property
    def text(self) -> str:
        return self._bom + self._text.replace("\n", self._newline)

    def get(self, key: Key) -> Any:
        return _at(self._data, key)

    def merge(self, key: Key, value: Any) -> None:
        """Like `set`, but a table keeps the entries that `value` does not mention."""
        if isinstance(value, dict) and isinstance(self.get(key), dict):
            for name, entry in value.items():
                self.merge((*key, name), entry)
        else:
            self.set(key, present(value))

    def set(self, key: Key, value: Any) -> None:
        """`ABSENT` removes the key. Parents that are missing, or are not tables, become tables."""
        current = self.get(key)
        if _same(current, value):
            return
        if value is ABSENT:
            self._edit(key, value, lambda: self._syntax.remove(self._text, key))
        elif not isinstance(self.get(key[:-1]), dict):
            self.set(key[:-1], {key[-1]: value})
        elif value and isinstance(value, dict) and isinstance(current, dict):
            for name in value | current:
                self.set((*key, name), value.get(name, ABSENT))
        else:
            self._edit(key, value, lambda: self._syntax.put(self._text, key, value))

    def _edit(self, key: Key, value: Any, edit: Callable[[], str]) -> None:
        try:
            text = edit()
            data = self._syntax.load(text)
        except (ValueError, LookupError, RecursionError):
            data = None
        # In TOML, a table with no header of its own goes with its last entry.
        outcomes, parent = [_with(self._data, key, value)], key
        while value is ABSENT and (parent := parent[:-1]) and _at(outcomes[-1], parent) == {}:
            outcomes.append(_with(outcomes[-1], parent, ABSENT))
        if not any(_same(data, outcome) for outcome in outcomes):
            raise MagnitudeError(
                f"cannot change {dotted(key)} in {self._source} without disturbing other settings: "
                "write it out plainly, once, with no aliases"
            )
        self._text, self._data = text, data


def dotted(key: Key) -> str:
    return ".".join(key)


def nested(key: Key, value: Any) -> Any:
    return {key[0]: nested(key[1:], value)} if key else value


def present(value: Any) -> Any:
    """A value without its `ABSENT` entries."""
    if not isinstance(value, dict):
        return value
    return {name: present(entry) for name, entry in value.items() if entry is not ABSENT}


def _at(value: Any, key: Key) -> Any:
    for name in key:
        value = value.get(name, ABSENT) if isinstance(value, dict) else ABSENT
    return value


def _with(data: dict[str, Any], key: Key, value: Any) -> dict[str, Any]:
    name = key[0]
    changed = data | {name: _with(data[name], key[1:], value) if key[1:] else value}
    return {name: entry for name, entry in changed.items() if entry is not ABSENT}


def _same(one: Any, other: Any) -> bool:
    """Equality, except that NaN equals itself and true is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[name], other[name]) for name in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, bool) != isinstance(other, bool):
        return False
    return bool(one == other or (one != one and other != other))
