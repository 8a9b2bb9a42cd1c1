"""Typed access to a checkpoint's settings, so that only checked numbers get any further."""

import math
import reprlib
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from magnitude.errors import CheckpointError

MAX_COUNT = 2**31 - 1


class Config:
    """A model's config.json or GGUF metadata. Each getter takes alternative spellings of one key,
    and treats null as absent. Without a `default`, an absent key is an error."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = values
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return self._values.get(self._prefix + key) is not None

    def count(
        self, *keys: str, default: int | None = None, least: int = 1, most: int = MAX_COUNT
    ) -> int:
        key, value = self._find(keys, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not _is(value, Integral) or not least <= value <= MAX_COUNT:
            raise _wrong(key, value, f"a whole number from {least} to {MAX_COUNT}")
        if value > most:
            raise CheckpointError(f"the model's {key} of {value} exceeds the limit of {most}")
        return int(value)

    def number(self, *keys: str, default: float | None = None) -> float:
        key, value = self._find(keys, default)
        if not _is(value, Real) or not abs(value) < 1e38 or math.isnan(value):
            raise _wrong(key, value, "a finite number")
        return float(value)

    def positive(self, *keys: str, default: float | None = None) -> float:
        value = self.number(*keys, default=default)
        if value < 1e-38:
            raise _wrong(self._find(keys, default)[0], value, "above zero")
        return value

    def flag(self, *keys: str, default: bool | None = None) -> bool:
        key, value = self._find(keys, default)
        if not isinstance(value, bool):
            raise _wrong(key, value, "true or false")
        return value

    def text(self, *keys: str, default: str | None = None) -> str:
        key, value = self._find(keys, default)
        if not isinstance(value, str):
            raise _wrong(key, value, "text")
        return value

    def items(self, *keys: str, length: int | None = None) -> list["Config"]:
        """A list's items, each under the key `item`; empty if absent. With `length`, the list must
        have at least that many, and a lone value stands for all of them."""
        key, value = self._find(keys, ())
        if hasattr(value, "tolist"):
            value = value.tolist()
        if not isinstance(value, list | tuple):
            if length is None:
                raise _wrong(key, value, "a list")
            value = [value] * length
        if value and len(value) < (length or 0):
            raise _wrong(key, value, f"a list of {length}")
        return [Config({f"{key} item": item}, f"{key} ") for item in value[:length]]

    def flags(self, *keys: str, length: int) -> list[bool]:
        """A list of true and false, or of 1 and 0, read as `items` reads it."""
        key, value = self._find(keys, ())
        items = [each._find(("item",), None)[1] for each in self.items(*keys, length=length)]
        if not all(isinstance(item, Integral) and item in (0, 1) for item in items):
            raise _wrong(key, value, "a list of 0s and 1s")
        return [bool(item) for item in items]

    def section(self, *keys: str) -> "Config":
        """A nested object; empty if absent."""
        key, value = self._find(keys, {})
        if not isinstance(value, Mapping):
            raise _wrong(key, value, "an object")
        return Config(value)

    def sections(self) -> dict[str, "Config"]:
        """Every nested object, by its key."""
        return {k: Config(v) for k, v in self._values.items() if isinstance(v, Mapping)}

    def _find(self, keys: tuple[str, ...], default: object) -> tuple[str, Any]:
        for key in keys:
            if key in self:
                return self._prefix + key, self._values[self._prefix + key]
        if default is None:
            raise CheckpointError(f"the model's settings lack {self._prefix + keys[0]}")
        return self._prefix + keys[0], default


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _wrong(key: str, value: object, expected: str) -> CheckpointError:
    return CheckpointError(f"the model's {key} must be {expected}, not {reprlib.repr(value)}")
