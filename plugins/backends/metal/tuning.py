"""Offers a model's matmuls and attention for tuning, on its own weights."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import mlx.core as mx
import numpy as np
from attrs import evolve, frozen

from magnitude.api import (
    PAGE_ENTRIES,
    Choice,
    Floats,
    Graph,
    KVFormat,
    Trial,
    Tunable,
    Window,
    ceil_div,
    digest,
    fusion,
    ops,
)

from . import attention, matmuls
from .attention import Sight
from .entries import entry_of
from .runtime import Runtime
from .step import attention_signature, is_plain
from .weights import Matrix, WeightArrays

DECODE_BYTES = 192 << 20
"""Several times the largest Apple cache, so that a trial reads from memory as decoding does."""
PREFILL_ROWS = 256
DEPTH = 4096
_MOST_CALLS = 32
Call = Callable[[mx.array, Choice], mx.array]


@frozen
class _Setup:
    """Calls to make one after another, on the same input."""

    x: mx.array
    calls: Sequence[Call]
    share: float
    """The share of the model's calls of this kind that these are."""


class _Trial:
    def __init__(self, runtime: Runtime, setup: _Setup, choice: Choice) -> None:
        self._runtime, self._setup, self._choice = runtime, setup, choice
        self._last = setup.x

    def seconds(self) -> float:
        with self._runtime.entered():
            x = self._setup.x
            for call in self._setup.calls:
                self._last = call(x, self._choice)
                # As in a model, each must wait for the one before.
                x = self._setup.x + 0 * self._last.reshape(-1)[0]
            start = time.perf_counter()
            mx.eval(self._last)
            return (time.perf_counter() - start) / self._setup.share

    def result(self) -> Floats:
        with self._runtime.entered():
            return np.array(self._last).ravel()


def tunables(
    graph: Graph, runtime: Runtime, weights: WeightArrays, kv: KVFormat, memory: int, identity: str
) -> dict[Hashable, Tunable]:
    """The tunable kernels, by the signature under which a step looks its choice up."""
    found: dict[Hashable, Tunable] = {}

    def offer(
        signature: Hashable,
        name: str,
        workload: str,
        parameters: Mapping[str, Sequence[int]],
        prepare: Callable[[], _Setup],
    ) -> None:
        if parameters:
            found[signature] = Tunable(
                name=f"{workload} {name}",
                key=digest(identity, signature),
                workload=workload,
                parameters=parameters,
                tolerance=5e-3,
                bench=partial(_bench, runtime, prepare),
            )

    linears: dict[tuple[Hashable, bool], list[ops.Linear]] = defaultdict(list)
    for value in graph.values:
        if isinstance(op := value.op, ops.Linear):
            for few in (True,) if value.selected else (True, False):
                linears[matmuls.signature(weights.matrices[op.weight], few), few].append(op)
    for (signature, few), alike in linears.items():
        matrices, first = [weights.matrices[op.weight] for op in alike], alike[0]
        size = f"{first.weight.format.name} {matrices[0].rows}x{first.weight.columns}"
        offer(
            signature,
            f"{'experts' if first.stacked else 'matmul'} {size}",
            "decode" if few else "prefill",
            matmuls.parameters(runtime, matrices[0], few),
            partial(_matmuls, runtime, matrices, first.slots * first.stacked, few),
        )
    attends: dict[tuple[Hashable, bool], list[fusion.Attend]] = defaultdict(list)
    for node in fusion.fuse(graph) if runtime.has_kernels else ():
        if isinstance(node, fusion.Attend):
            for short in (True, False) if is_plain(node) else (True,):
                attends[attention_signature(node, kv, short), short].append(node)
    for (signature, short), nodes in attends.items():
        cache = nodes[0].op.cache
        entry, share = entry_of(cache, kv), nodes[0].queries.width // (cache.heads * cache.key_dim)
        offer(
            signature,
            f"attention {kv.name}, heads of {cache.key_dim}{' (sensitive)' * cache.sensitive}",
            "decode" if short else "prefill",
            attention.parameters(entry, share) if short else attention.long_parameters(entry),
            partial(_attention, runtime, nodes, kv, memory)
            if short
            else partial(_long_attention, runtime, nodes, kv),
        )
    return found


@contextmanager
def _bench(runtime: Runtime, prepare: Callable[[], _Setup]) -> Iterator[Callable[[Choice], Trial]]:
    with runtime.entered():
        setup = prepare()
    yield partial(_Trial, runtime, setup)


def _matmuls(runtime: Runtime, matrices: Sequence[Matrix], slots: int, few: bool) -> _Setup:
    random, first = np.random.default_rng(0), matrices[0]
    x = mx.array(random.standard_normal((1 if few else PREFILL_ROWS, first.columns), np.float32))
    picks = mx.array(random.integers(0, first.count, (1, slots), np.uint32)) if slots else None
    read = max(slots, 1) * first.rows * first.layout.row_bytes(first.columns)
    some = matrices[: min(DECODE_BYTES // read + 1, _MOST_CALLS) if few else 1]

    def call(matrix: Matrix, x: mx.array, choice: Choice) -> mx.array:
        return matmuls.matmul(runtime, matrix, x, picks, choice)

    return _Setup(x, [partial(call, matrix) for matrix in some], len(some) / len(matrices))


def _sample(node: fusion.Attend, kv: KVFormat, rows: int) -> tuple[Sight, mx.array, int]:
    """A cache, queries for its last rows, and its number of pages."""
    cache = node.op.cache
    depth = min(DEPTH, cache.retention.tokens) if isinstance(cache.retention, Window) else DEPTH
    pages, heads = ceil_div(depth + rows - 1, PAGE_ENTRIES), node.queries.width // cache.key_dim
    shape = entry_of(cache, kv), cache.heads, heads, rows, pages, bool(node.entries)
    return *attention.sample_sight(*shape), pages


def _long_attention(runtime: Runtime, nodes: Sequence[fusion.Attend], kv: KVFormat) -> _Setup:
    sight, queries, pages = _sample(nodes[0], kv, PREFILL_ROWS)
    seen, scale = partial(attention.sample_seen, PREFILL_ROWS, pages), queries.shape[-1] ** -0.5
    mx.eval(sight.cache, queries)

    def call(x: mx.array, choice: Choice) -> mx.array:
        arguments = sight, range(pages), x, scale, seen, bool(choice["fused"])
        ((mixed, _),) = attention.attend_long(runtime, *arguments)
        return mixed

    return _Setup(queries, [call], 1 / len(nodes))


def _attention(
    runtime: Runtime, nodes: Sequence[fusion.Attend], kv: KVFormat, memory: int
) -> _Setup:
    sight, queries, pages = _sample(nodes[0], kv, 1)
    count = min(min(DECODE_BYTES, memory) // sight.cache.nbytes + 1, len(nodes), _MOST_CALLS)
    copies = [sight.cache + 0 for _ in range(count)]
    mx.eval(copies, queries)

    def call(words: mx.array, x: mx.array, choice: Choice) -> mx.array:
        own, scale = evolve(sight, cache=words), nodes[0].op.scale
        stored = attention.attend_stored(runtime, own, x, scale, pages * PAGE_ENTRIES, choice)
        return (stored or attention.attend_in_blocks(own, range(pages), x, scale))[0]

    return _Setup(queries, [partial(call, words) for words in copies], count / len(nodes))
