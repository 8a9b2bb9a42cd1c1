"""Where each layer's state lies in a page."""

from collections.abc import Callable
from itertools import accumulate

from magnitude.graph.graph import Graph
from magnitude.graph.state import Retention, State


class PageGroup:
    """The layers that share a page, one after another."""

    def __init__(self, index: int, retention: Retention, sizes: dict[State, int]) -> None:
        *starts, self.page_bytes = accumulate(sizes.values(), initial=0)
        self.index = index
        self.retention = retention
        self.offsets = dict(zip(sizes, starts, strict=True))


def page_groups(graph: Graph, state_bytes: Callable[[State], int]) -> list[PageGroup]:
    """A graph's state groups, in the order of `Executor.pools`."""
    return [
        PageGroup(index, retention, {state: state_bytes(state) for state in states})
        for index, (retention, states) in enumerate(graph.state_groups.items())
    ]
