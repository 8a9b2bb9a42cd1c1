"""The built-in tuner."""

from collections.abc import Callable

from magnitude.api import Tuner, hookimpl

from .descent import search


@hookimpl
def register_tuners(register: Callable[[Tuner], None]) -> None:
    register(Tuner(name="descent", search=search))
