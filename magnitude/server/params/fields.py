"""Typed access to the fields of a JSON object. Null is the same as absent."""

from collections.abc import Mapping
from typing import Any, TypeVar

from magnitude.errors import RequestError

T = TypeVar("T")

_LARGEST = 2**64


class Fields:
    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values = values
        self._path = path

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def path_of(self, name: str) -> str:
        return self._path + name

    @property
    def path(self) -> str:
        """Where this object is in the request."""
        return self._path.removesuffix(".")

    def error(self, name: str, complaint: str) -> RequestError:
        return RequestError(f"{self.path_of(name)} {complaint}", self.path_of(name))

    def flag(self, name: str) -> bool:
        value = self.get(name)
        if value is not None and not isinstance(value, bool):
            raise self.error(name, "must be true or false")
        return bool(value)

    def switch(self, name: str) -> bool | None:
        return None if self.get(name) is None else self.flag(name)

    def text(self, name: str) -> str | None:
        value = self.get(name)
        if value is not None and not isinstance(value, str):
            raise self.error(name, "must be a string")
        return value

    def required_text(self, name: str) -> str:
        if (value := self.text(name)) is None:
            raise self.error(name, "must be a string")
        return value

    def name(self) -> str:
        if not (value := self.required_text("name")):
            raise self.error("name", "must not be empty")
        return value

    def choice(self, name: str, choices: Mapping[str, T]) -> T:
        value = self.get(name)
        if not isinstance(value, str) or value not in choices:
            raise self.error(name, f"must be one of {', '.join(choices)}")
        return choices[value]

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

    def unwrapped(self, name: str) -> "Fields":
        """Chat completions put under `name` what other protocols put beside `type`."""
        return self if self.get(name) is None else self.object(name)

    def objects(self, name: str) -> list["Fields"]:
        value = self.get(name)
        if value is not None and not isinstance(value, list):
            raise self.error(name, "must be a list")
        items = Fields({f"{name}[{n}]": item for n, item in enumerate(value or ())}, self._path)
        return [items.object(key) for key in items.values]

    def blocks(self, name: str) -> list["Fields"]:
        """Content, where a string is short for one block of text."""
        value = self.get(name)
        if isinstance(value, str):
            return [Fields({"type": "text", "text": value})]
        if value is not None and not isinstance(value, list):
            raise self.error(name, "must be a string or a list")
        return self.objects(name)


def is_whole(value: Any) -> bool:
    """JSON has one kind of number, so `2.0` counts. `true` does not."""
    return type(value) is int or (type(value) is float and value.is_integer())
