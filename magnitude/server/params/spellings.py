"""Finds a setting under any of the names that servers give it."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from attrs import frozen

from magnitude.errors import RequestError
from magnitude.server.params.fields import Fields, is_whole

T = TypeVar("T")

NO_LIMIT = -1
_HOLDERS = ("", "options.", "extra_params.")
"""Ollama's clients put settings in `options`, and llama.cpp's may put them in `extra_params`."""


@frozen
class Given:
    """A field that a request holds, and that is not null."""

    holder: Fields
    name: str

    @property
    def value(self) -> Any:
        return self.holder.get(self.name)

    @property
    def path(self) -> str:
        return self.holder.path_of(self.name)

    def error(self, complaint: str) -> RequestError:
        return self.holder.error(self.name, complaint)


def spelled(body: Fields, names: Iterable[str]) -> list[Given]:
    """Those of `names` that the body holds, in that order. A dot leads into an object."""
    found = []
    for path in (holder + name for name in names for holder in _HOLDERS):
        *steps, name = path.split(".")
        holder = body
        for step in steps:
            holder = holder.object(step) if isinstance(holder.get(step), dict) else Fields({})
        if holder.get(name) is not None:
            found.append(Given(holder, name))
    return found


def agreed(readings: Sequence[tuple[Given, T | None]]) -> T | None:
    """The one value that a setting's spellings have. A reading of None asks for nothing."""
    asked = [(given, value) for given, value in readings if value is not None]
    for given, value in asked[1:]:
        if value != asked[0][1]:
            raise given.error(f"disagrees with {asked[0][0].path}: send only one of them")
    return asked[0][1] if asked else None


def tightest(
    limits: Sequence[Given], what: str, least: int, unlimited: Sequence[int]
) -> int | None:
    """The smallest limit, which keeps all of them. None if there is none, or else `NO_LIMIT`."""
    for given in limits:
        if not is_whole(given.value) or (given.value < least and given.value not in unlimited):
            # An agent that finds `max_tokens` in a message takes it for a context overflow.
            expected = f"a whole number of at least {least}, or {NO_LIMIT} for no limit"
            raise RequestError(f"{what} must be {expected}", given.path)
    finite = [int(given.value) for given in limits if given.value >= least]
    return min(finite, default=NO_LIMIT) if limits else None
