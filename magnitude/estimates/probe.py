"""A made-up model, whose footprint and speed on a device stand for those of real ones."""

from functools import cache

import numpy as np
from attrs import frozen

from magnitude.errors import UnsupportedError
from magnitude.graph.blocks import expert_mlp, gated_mlp
from magnitude.graph.builder import attention, cache_write, embed, linear, rms_norm, rope
from magnitude.graph.graph import Graph
from magnitude.graph.primitives import gather, top_k
from magnitude.graph.rotary import Rotary
from magnitude.graph.state import KVCache
from magnitude.graph.value import Value
from magnitude.interfaces.registry import installed
from magnitude.weights.formats import Bytes, Encoder
from magnitude.weights.tensor import Tensor

_HEAD = 256
_ROTARY = Rotary(_HEAD, tuple(0.8**pair for pair in range(_HEAD // 2)))
_QUERIES_A_KEY = 8
_DISTINCT_ROWS = 16


@frozen
class Probe:
    """A plain decoder. The wide one spends its time on weights, the narrow one between kernels."""

    width: int
    distinct_layers: int
    """Later layers use the same weights again, by when no cache still holds them."""

    def graph(self, layers: int, vocabulary: int = 1024) -> Graph:
        width, keys = self.width, _HEAD * max(self.width // _HEAD // _QUERIES_A_KEY, 1)
        sizes = [(width, width), (keys, width), (keys, width), (width, width)]
        sizes += [(3 * width, width), (3 * width, width), (width, 3 * width)]
        weights = [[_matrix(*size) for size in sizes] for _ in range(self.distinct_layers)]
        table = _matrix(vocabulary, width)
        x = embed(table)
        for index in range(layers):
            query, key, value, output, gate, up, down = weights[index % len(weights)]
            normed = _norm(x, width)
            queries, own = (rope(_norm(linear(normed, w), _HEAD), _ROTARY) for w in (query, key))
            written = cache_write(own, linear(normed, value), KVCache(keys // _HEAD, _HEAD, _HEAD))
            x = x + linear(attention(queries, written), output)
            x = x + gated_mlp(_norm(x, width), gate, up, down, "silu")
        return Graph({"logits": linear(_norm(x, width), table)}, 2**20)


WIDE = Probe(width=4096, distinct_layers=8)
NARROW = Probe(width=1024, distinct_layers=64)


def routed_graph() -> Graph:
    """Little but experts, for timing how fast a device fetches them."""
    width, hidden, experts, chosen = 2048, 512, 16, 8
    table = _matrix(1024, width)
    x = embed(table)
    for _ in range(8):
        normed = _norm(x, width)
        scores = linear(normed, _matrix(experts, width))
        best = top_k(scores, chosen)
        gate, up = (_matrix(experts, hidden, width) for _ in range(2))
        matrices = gate, up, _matrix(experts, width, hidden)
        x = x + expert_mlp(normed, best, gather(scores, best), matrices, "silu")
    return Graph({"logits": linear(_norm(x, width), table)}, 2**20)


def _norm(x: Value, size: int) -> Value:
    return rms_norm(x, size, 1e-6)


def _matrix(*shape: int) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        return _encoded_rows(encoder, columns)[np.arange(start, stop) % _DISTINCT_ROWS]

    columns = shape[-1]
    encoder = _smallest_encoder(columns)
    return Tensor("probe", shape, encoder.format, read)


@cache
def _encoded_rows(encoder: Encoder, columns: int) -> Bytes:
    values = np.random.default_rng(0).normal(0, columns**-0.5, (_DISTINCT_ROWS, columns))
    return encoder.encode(values.astype(np.float32))


def _smallest_encoder(columns: int) -> Encoder:
    """Most models that people run have about as few bits."""
    encoders = [e for r in installed().recipes.values() if (e := r.choose(columns, False))]
    if not encoders:
        raise UnsupportedError("no installed plugin quantizes weights, which estimates need")
    return min(encoders, key=lambda encoder: encoder.format.block_bytes / encoder.format.block)
