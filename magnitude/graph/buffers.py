"""Assigns an executor's values to as few buffers as their lifetimes allow."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from magnitude.graph.fusion import Node
from magnitude.graph.value import Value


def share_buffers(nodes: Sequence[Node], keep: Collection[Value]) -> dict[Value, Value]:
    """Map each value to the first value that used its buffer. Only values of one shape share, and a
    node never writes a buffer that it reads. Values in `keep` stay readable after the last node."""
    last_read = {value: index for index, node in enumerate(nodes) for value in node.reads}
    free: dict[tuple[int, bool], list[Value]] = defaultdict(list)
    owners: dict[Value, Value] = {}
    for index, node in enumerate(nodes):
        for value in node.reads:
            owners.setdefault(value, value)  # the input of a part of a graph
        for value in node.writes:
            spare = free[value.width, value.selected]
            owners[value] = spare.pop() if spare else value
        for value in dict.fromkeys(node.reads):
            if last_read[value] == index and value not in keep:
                free[value.width, value.selected].append(owners[value])
    return owners
