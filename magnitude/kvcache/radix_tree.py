"""A radix tree that finds the stored sequences of cache keys most like a prompt's."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Keys = NDArray[np.signedinteger[Any]]
"""One cache key for each position: see `TokenSequence.keys`."""


def as_keys(keys: Sequence[int]) -> Keys:
    return np.array(keys, np.int64)


def common_length(first: Keys, second: Keys) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


class _Node(Generic[T]):
    def __init__(self, edge: Keys) -> None:
        self.edge = edge.copy()  # A view would keep a whole conversation alive.
        self.children: dict[int, _Node[T]] = {}
        self.value: T | None = None


class RadixTree(Generic[T]):
    """A radix tree over cache keys. Every node but the root has a value or at least two
    children."""

    def __init__(self) -> None:
        self._root: _Node[T] = _Node(as_keys(()))

    def put(self, keys: Keys, value: T) -> None:
        node = self._root
        while len(keys):
            child = node.children.get(int(keys[0]))
            if child is None:
                child = _Node(keys)
            elif (shared := common_length(child.edge, keys)) < len(child.edge):
                lower, child = child, _Node(keys[:shared])
                lower.edge = lower.edge[shared:].copy()
                child.children[int(lower.edge[0])] = lower
            node.children[int(keys[0])] = child
            node, keys = child, keys[len(child.edge) :]
        node.value = value

    def remove(self, keys: Keys) -> None:
        path = [node for node, _ in self._walk(keys)]
        path[-1].value = None
        for parent, node in reversed(list(pairwise(path))[-2:]):
            if node.value is None and len(node.children) < 2:
                del parent.children[int(node.edge[0])]
                for child in node.children.values():
                    child.edge = np.concatenate([node.edge, child.edge])
                    parent.children[int(child.edge[0])] = child

    def nearest(self, keys: Keys) -> Iterator[tuple[int, T]]:
        """The values that share a start with `keys`, each after the length of that start. The
        longest comes first, and among equals, one that ends there."""
        below = None
        for node, shared in reversed(self._walk(keys)[1:]):
            pending = [node]
            while pending:
                each = pending.pop()
                if each.value is not None:
                    yield shared, each.value
                pending += [child for child in each.children.values() if child is not below]
            below = node

    def _walk(self, keys: Keys) -> list[tuple[_Node[T], int]]:
        """The nodes on the way, each with how many keys match down to it."""
        node, depth = self._root, 0
        path = [(node, depth)]
        while depth < len(keys) and (child := node.children.get(int(keys[depth]))):
            shared = common_length(child.edge, keys[depth:])
            node, depth = child, depth + shared
            path.append((node, depth))
            if shared < len(child.edge):
                break
        return path
