"""A radix tree that finds the stored token sequences most like a prompt."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Tokens = NDArray[np.int32]


def as_tokens(tokens: Sequence[int]) -> Tokens:
    return np.array(tokens, np.int32)


def common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


class _Node(Generic[T]):
    def __init__(self, edge: Tokens) -> None:
        self.edge = edge.copy()  # A view would keep a whole conversation alive.
        self.children: dict[int, _Node[T]] = {}
        self.value: T | None = None


class PrefixTree(Generic[T]):
    """Every node but the root has a value or at least two children."""

    def __init__(self) -> None:
        self._root: _Node[T] = _Node(as_tokens(()))

    def put(self, tokens: Tokens, value: T) -> None:
        node = self._root
        while len(tokens):
            child = node.children.get(int(tokens[0]))
            if child is None:
                child = _Node(tokens)
            elif (shared := common_length(child.edge, tokens)) < len(child.edge):
                lower, child = child, _Node(tokens[:shared])
                lower.edge = lower.edge[shared:].copy()
                child.children[int(lower.edge[0])] = lower
            node.children[int(tokens[0])] = child
            node, tokens = child, tokens[len(child.edge) :]
        node.value = value

    def remove(self, tokens: Tokens) -> None:
        path = [node for node, _ in self._walk(tokens)]
        path[-1].value = None
        for parent, node in reversed(list(pairwise(path))[-2:]):
            if node.value is None and len(node.children) < 2:
                del parent.children[int(node.edge[0])]
                for child in node.children.values():
                    child.edge = np.concatenate([node.edge, child.edge])
                    parent.children[int(child.edge[0])] = child

    def nearest(self, tokens: Tokens) -> Iterator[tuple[int, T]]:
        """The values that share a start with `tokens`, each after the length of that start. The
        longest comes first, and among equals, one that ends there."""
        below = None
        for node, shared in reversed(self._walk(tokens)[1:]):
            pending = [node]
            while pending:
                each = pending.pop()
                if each.value is not None:
                    yield shared, each.value
                pending += [child for child in each.children.values() if child is not below]
            below = node

    def _walk(self, tokens: Tokens) -> list[tuple[_Node[T], int]]:
        """The nodes on the way, each with how many tokens match down to it."""
        node, depth = self._root, 0
        path = [(node, depth)]
        while depth < len(tokens) and (child := node.children.get(int(tokens[depth]))):
            shared = common_length(child.edge, tokens[depth:])
            node, depth = child, depth + shared
            path.append((node, depth))
            if shared < len(child.edge):
                break
        return path
