"""A graph as a function of arrays, compiled for each shape of short step that comes twice."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx

from magnitude.api import Graph, KVCache, State, Value, fusion, ops

from .batch import Feed, Shape
from .step import MetalModel, StepBuilder

_COMPILED_SHAPES = 64
Built = tuple[dict[str, mx.array], list[Any], list[mx.array]]
"""The outputs, the new arrays of `Program.written`, and the values that the first half leaves."""


class Program:
    def __init__(self, graph: Graph, model: MetalModel) -> None:
        nodes = fusion.fuse(graph)
        touched = [_state_of(node) for node in nodes]
        cut = _middle(touched)
        self.widths = {name: value.width for name, value in graph.outputs.items()}
        self.states = list(dict.fromkeys(filter(None, touched)))
        self.written = [state for states in graph.state_groups.values() for state in states]
        self.early = {state for state in touched[:cut] if state}
        """The states of the first half. The second half uses none of its caches."""
        last = dict(zip(touched, nodes, strict=True))
        self.unread = [
            state
            for state in self.written
            if isinstance(last[state], fusion.Store) or not isinstance(state, KVCache)
        ]
        """The new states that evaluating the outputs would not compute."""
        self.graph = graph
        self.needs_order = bool(graph.inputs) or not all(v.selected for v in graph.outputs.values())
        later = {value for node in nodes[cut:] for value in node.reads}
        crossing = [value for node in nodes[:cut] for value in node.writes if value in later]
        build = partial(_build, model, graph, nodes, self.states, self.written, crossing)
        self._function = lru_cache(_COMPILED_SHAPES)(lambda shape, sizes: _Lazy(build, shape))
        self._build, self._compiles = build, model.runtime.compiles

    def __call__(self, shape: Shape, feed: Feed, states: list[Any], sizes: Sequence[int]) -> Built:
        """`sizes` are those of the pools, whose arrays' shapes a compiled step depends on too."""
        if self._compiles and shape.extents[-1].start is None:
            return self._function(shape, tuple(sizes))(feed, states)
        return self._build(shape, feed, states)


class _Lazy:
    """The first call is not compiled. It may be the last, and it checks the kernels it needs."""

    def __init__(self, build: Callable[[Shape, Feed, list[Any]], Built], shape: Shape) -> None:
        def step(feed: Feed, states: list[Any]) -> Built:
            return build(shape, feed, states)

        self._plain = step
        self._compiled: Callable[[Feed, list[Any]], Built] | None = None

    def __call__(self, feed: Feed, states: list[Any]) -> Built:
        if self._compiled:
            return self._compiled(feed, states)
        built = self._plain(feed, states)
        self._compiled = mx.compile(self._plain)
        return built


def _build(
    model: MetalModel,
    graph: Graph,
    nodes: Sequence[fusion.Node],
    used: Sequence[State],
    written: Sequence[State],
    crossing: Sequence[Value],
    shape: Shape,
    feed: Feed,
    states: list[Any],
) -> Built:
    # Assigning to part of an array changes its Python object, so work on new ones.
    own = [x[:] if isinstance(x, mx.array) else x for x in states]
    builder = StepBuilder(model, shape, feed, dict(zip(used, own, strict=True)))
    for name, value in graph.inputs.items():
        builder.known[value] = feed[f"input {name}"][mx.argsort(feed["given"])]
    for node in nodes:
        if shape.outputs or not any(value.selected for value in node.writes):
            builder.add(node)
    outputs = {}
    for name, value in graph.outputs.items():
        if not value.selected:
            outputs[name] = builder.rows(value, -1)[feed["given"]]
        elif shape.outputs:
            outputs[name] = builder.rows(value, -1)
    return (
        outputs,
        [builder.states[state] for state in written],
        [builder.known[value] for value in crossing if value in builder.known],
    )


def _state_of(node: fusion.Node) -> State | None:
    match node:
        case fusion.Store():
            return node.cache
        case fusion.Attend():
            return node.op.cache
        case fusion.Single(value):
            return (
                value.op.cache if isinstance(value.op, ops.TopEntries) else value.op.written_state
            )
    return None


def _middle(touched: Sequence[State | None]) -> int:
    """The step nearest the middle that first uses a state, with no cache in use across it."""
    last = {state: index for index, state in enumerate(touched) if isinstance(state, KVCache)}
    cuts, busy_until = [0], -1
    for index, state in enumerate(touched):
        if state and index > busy_until:
            cuts.append(index)
        if isinstance(state, KVCache):
            busy_until = max(busy_until, last[state])
    return min(cuts, key=lambda cut: abs(2 * cut - len(touched)))
