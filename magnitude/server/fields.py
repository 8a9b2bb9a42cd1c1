"""Typed access to the fields of a JSON object. Null is the same as absent."""

from collections.abc import Mapping
from typing import Any

from magnitude.errors import RequestError

_LARGEST = 2**64


class Fields:
    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values = values
        self._path = path

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def error(self, name: str, complaint: str) -> RequestError:
        return RequestError(f"{self._path}{name} {complaint}", self._path + name)

    def flag(self, name: str) -> bool:
        value = self.get(name)
        if value is not None and not isinstance(value, bool):
            raise self.error(name, "must be true or false")
        return bool(value)

    def number(self, name: str) -> float | None:
        value = self.get(name)
        if value is None:
            return None
        if type(value) not in (int, float):
            raise self.error(name, "must be a number")
        if abs(value) > _LARGEST:
            raise self.error(name, "is out of range")
        return float(value)

    def integer(self, name: str, within: range | None = None) -> int | None:
        value = self.get(name)
        if value is None:
            return None
        if not is_whole(value):
            raise self.error(name, "must be a whole number")
        if within is not None and int(value) not in within:
            raise self.error(name, f"must be from {within[0]} to {within[-1]}")
        if abs(value) > _LARGEST:
            raise self.error(name, "is out of range")
        return int(value)

    def object(self, name: str) -> "Fields":
        value = self.get(name)
        if value is not None and not isinstance(value, dict):
            raise self.error(name, "must be an object")
        return Fields(value or {}, f"{self._path}{name}.")


def is_whole(value: Any) -> bool:
    """JSON has one kind of number, so `2.0` counts. `true` does not."""
    return type(value) is int or (type(value) is float and value.is_integer())
