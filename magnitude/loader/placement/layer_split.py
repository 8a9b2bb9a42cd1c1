"""Chooses which layers each device gets. It knows only numbers, so any machine can be described."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import accumulate

from attrs import frozen

from magnitude.loader.memory_budget import SHORTEST_CONTEXT, USEFUL_CONTEXT

ALIKE = 1.25
"""Measured bandwidths within this ratio count as equal, so that noise does not move layers."""
CONTEXT_COST = 1.05
"""A default context is longer than `USEFUL_CONTEXT` only while decoding takes at most this long."""


@frozen(kw_only=True)
class LayerBudget:
    """What one device offers to a model's layers."""

    bytes: int
    """The memory for weights and state, after the workspace."""
    bandwidth: float
    layer_bytes: Callable[[int], Sequence[int]]
    """What each layer would take there, with its state for a context of so many tokens."""
    least: int = 0
    most: int | None = None
    """Limits on its number of layers."""


@frozen
class LayerSplit:
    layers: Sequence[range]
    """Each device's layers. Some may have none."""
    context: int


def speeds(bandwidths: Sequence[float]) -> list[float]:
    """Each bandwidth, or that of a faster device that it is like."""
    tiers: list[float] = []
    for bandwidth in sorted(bandwidths, reverse=True):
        if not tiers or tiers[-1] > ALIKE * bandwidth:
            tiers.append(bandwidth)
    return [min(tier for tier in tiers if tier >= bandwidth) for bandwidth in bandwidths]


def lay_out(
    budgets: Sequence[LayerBudget],
    read: Sequence[int],
    starts: Collection[int],
    longest: int,
    context: int | None,
    context_cost: float = CONTEXT_COST,
) -> LayerSplit | None:
    """Layers follow the order of `budgets`. `read` is the bytes of each layer that a step reads,
    and a stage may begin only at one of `starts`. The result is None if nothing fits."""

    @cache
    def best(tokens: int) -> tuple[int, list[range]] | None:
        return _fastest(budgets, read, starts, tokens)

    least = context or min(SHORTEST_CONTEXT, longest)
    tokens = last_that(lambda n: bool(best(n)), least, context or min(USEFUL_CONTEXT, longest))
    if tokens < least or not (found := best(tokens)):
        return None
    if not context:
        slowest = context_cost * found[0]
        tokens = last_that(
            lambda n: (b := best(n)) is not None and b[0] <= slowest, tokens, longest
        )
    return LayerSplit((best(tokens) or found)[1], tokens)


def last_that(holds: Callable[[int], bool], first: int, last: int) -> int:
    """The highest number from `first` to `last` of which `holds` is true, or else `first - 1`."""
    if holds(last):  # This is the usual case, and each try lays a whole model out.
        return last
    return first - 1 + bisect_left(range(first, last), True, key=lambda n: not holds(n))


def _fastest(
    budgets: Sequence[LayerBudget], read: Sequence[int], starts: Collection[int], tokens: int
) -> tuple[int, list[range]] | None:
    """The least time for a step, in arbitrary whole units so that equal devices tie exactly. Of
    such layouts, the one whose fullest device is least full."""
    ends = sorted({0, *starts, len(read)})
    reads = [*accumulate(read, initial=0)]
    paces = speeds([budget.bandwidth for budget in budgets])
    reached: dict[int, tuple[int, float, list[range]]] = {0: (0, 0.0, [])}
    for number, (budget, pace) in enumerate(zip(budgets, paces, strict=True), 1):
        sizes = [*accumulate(budget.layer_bytes(tokens), initial=0)]
        slowness = round(1000 * max(paces) / pace)
        earlier, reached = reached, {}
        for start, (time, fullness, ranges) in earlier.items():
            for end in ends[-1:] if number == len(budgets) else ends[ends.index(start) :]:
                size, count = sizes[end] - sizes[start], end - start
                if (count and size > budget.bytes) or (
                    budget.most is not None and count > budget.most
                ):
                    break
                total = time + slowness * (reads[end] - reads[start])
                cost = total, max(fullness, size / max(budget.bytes, 1))
                if count >= budget.least and (end not in reached or cost < reached[end][:2]):
                    reached[end] = *cost, [*ranges, range(start, end)]
    found = reached.get(len(read))
    return (found[0], found[2]) if found else None
