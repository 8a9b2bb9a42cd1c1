"""What is known about one agent."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import field, frozen

from magnitude.connect.documents import Key
from magnitude.connect.target import Target
from magnitude.errors import MagnitudeError
from magnitude.utils.log import notice

PROVIDER = "magnitude"
NO_KEY = "none"
"""For agents that insist on a key when the server has none."""


@frozen
class Change:
    """What one settings file should say."""

    path: Path
    settings: Mapping[Key, Any]
    """Each is undone whole or not at all. A table is merged into what is there."""
    required: Mapping[Key, Any] = field(factory=dict)
    """What the agent demands of any such file: written if missing, and not undone."""
    secret: bool = False


@frozen
class Launch:
    arguments: Sequence[str]
    variables: Mapping[str, str] = field(factory=dict)


@frozen(kw_only=True)
class Agent:
    name: str
    """Its command, too."""
    title: str
    install: str
    min_context: int
    """With less, it cannot do even a short task."""
    roomy_context: int
    """With less, it summarizes its history every few turns."""
    changes: Callable[[Target], Sequence[Change]]
    launch: Callable[[Target, Sequence[str], Path], Launch]
    """Takes the user's arguments, and a private folder that lasts as long as the agent runs."""

    def check(self, target: Target) -> None:
        if target.context < self.min_context:
            raise MagnitudeError(
                f"{self.title} needs a context of at least {self.min_context:,} tokens, and "
                f"{target.model} is served with {target.context:,}: raise the server's --context, "
                "or serve a model with a longer one"
            )
        if target.context < self.roomy_context:
            notice(
                f"With a context under {self.roomy_context:,} tokens, {self.title} will summarize "
                "its history often."
            )


def folder(variable: str, default: Path) -> Path:
    chosen = os.environ.get(variable, "").strip()
    return Path(os.path.expanduser(chosen)).absolute() if chosen else default
