"""Drafters that suit any model family. A family's own prediction heads come with its plugin."""

from collections.abc import Callable

from magnitude.api import GraphDrafter, TextDrafter, hookimpl

from . import dflash, small_model, suffix


@hookimpl
def register_drafters(register: Callable[[GraphDrafter | TextDrafter], None]) -> None:
    register(TextDrafter(name="suffix", start=suffix.start, automatic=True))
    for drafter in dflash.DRAFTERS:
        register(drafter)
    register(
        GraphDrafter(
            name="small-model", reads=lambda _: True, build=small_model.build, fallback=True
        )
    )
