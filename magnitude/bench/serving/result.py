"""What a comparison found, under the names that `--json` gives it."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, Self

from attrs import frozen


@frozen
class Spread:
    median: float
    low: float
    high: float
    samples: Sequence[float | None]
    """One for each round, so that servers can be compared within a round."""

    @classmethod
    def of(cls, samples: Sequence[float | None]) -> Self | None:
        known = [sample for sample in samples if sample is not None]
        return cls(median(known), min(known), max(known), samples) if known else None


@frozen(kw_only=True)
class Entrant:
    label: str
    name: str
    speculation: str
    version: str | None
    settings: Mapping[str, str | int]


@frozen(kw_only=True)
class Measured:
    task: str
    context: int
    server: str
    """An entrant's label."""
    figures: Mapping[str, Spread | None]


@frozen(kw_only=True)
class Comparison:
    model: str
    date: str
    computer: Mapping[str, Any]
    settings: Mapping[str, Any]
    servers: Sequence[Entrant]
    results: Sequence[Measured]
