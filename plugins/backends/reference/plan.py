"""Evaluates a graph op by op, one sequence at a time."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

import magnitude.api as api
from magnitude.api import Floats, Graph, KVCache, KVFormat, PageTable, Rotary, Span, Window, ops

from .cache import Pool, rounded

MAX_ROWS = 512

_ACTIVATIONS: dict[ops.Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


class ReferencePlan:
    max_rows = MAX_ROWS
    max_outputs = MAX_ROWS

    def __init__(self, graph: Graph, weights: Mapping[api.Tensor, Tensor], kv: KVFormat) -> None:
        self.pools = [Pool(retention, states) for retention, states in graph.state_groups.items()]
        self._graph = graph
        self._weights = weights
        self._kv = kv

    def run(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        results = [self._run_span(span) for span in spans]
        return {
            name: torch.cat([result[name] for result in results]).numpy()
            for name in self._graph.outputs
        }

    def close(self) -> None:
        self.pools.clear()

    def _run_span(self, span: Span) -> dict[str, Tensor]:
        last_user = {source: value for value in self._graph.values for source in value.inputs}
        known: dict[api.Value, Tensor] = {}
        for value in self._graph.values:
            known[value] = self._evaluate(value.op, [known[v] for v in value.inputs], span)
            for source in value.inputs:
                if last_user[source] is value and not source.selected:
                    known.pop(source, None)
        return {name: known[value] for name, value in self._graph.outputs.items()}

    def _evaluate(self, op: ops.Op, inputs: list[Tensor], span: Span) -> Tensor:
        weights = self._weights
        match op, inputs:
            case ops.Embed(table), []:
                return weights[table][torch.tensor(span.tokens)]
            case ops.Linear(weight, bias), [x]:
                return functional.linear(x, weights[weight], weights[bias] if bias else None)
            case ops.RMSNorm(gain, epsilon), [x]:
                runs = x.unflatten(1, (-1, gain.columns))
                return functional.rms_norm(runs, [gain.columns], weights[gain], epsilon).flatten(1)
            case ops.Rope(rotary), [x]:
                return _rope(x, rotary, span.start)
            case ops.CacheWrite(cache), [keys, values]:
                return self._write(cache, keys, values, span)
            case ops.Attention(cache, scale), [queries, _]:
                return self._attend(cache, queries * scale, span)
            case ops.Activate(function), [x]:
                return _ACTIVATIONS[function](x)
            case ops.Add(), [x, y]:
                return x + y
            case ops.Multiply(), [x, y]:
                return x * y
            case ops.Select(), [x]:
                return x[len(x) - span.outputs :]
        raise api.UnsupportedError(f"the reference backend has no op {type(op).__name__}")

    def _pages(self, cache: KVCache, span: Span) -> tuple[Pool, PageTable]:
        group = [pool.retention for pool in self.pools].index(cache.retention)
        return self.pools[group], span.tables[group]

    def _write(self, cache: KVCache, keys: Tensor, values: Tensor, span: Span) -> Tensor:
        keys = rounded(keys.unflatten(1, (cache.heads, -1)), self._kv.key_bits)
        values = rounded(values.unflatten(1, (cache.heads, -1)), self._kv.value_bits)
        pool, table = self._pages(cache, span)
        pool.store(cache, table, span.start, torch.cat([keys, values], -1))
        return torch.empty(len(keys), 0)

    def _attend(self, cache: KVCache, queries: Tensor, span: Span) -> Tensor:
        stop = span.start + len(queries)
        reach = cache.retention.tokens if isinstance(cache.retention, Window) else stop
        start = max(span.start - reach + 1, 0)
        pool, table = self._pages(cache, span)
        entries = pool.load(cache, table, start, stop)
        keys, values = entries[..., : cache.key_dim], entries[..., cache.key_dim :]
        grouped = queries.unflatten(1, (cache.heads, -1, cache.key_dim))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys)
        distance = torch.arange(span.start, stop)[:, None] - torch.arange(start, stop)
        scores = scores.masked_fill((distance < 0) | (distance >= reach), -torch.inf)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1)


def _rope(x: Tensor, rotary: Rotary, start: int) -> Tensor:
    heads, pairs = x.unflatten(1, (-1, rotary.head_dim)), len(rotary.frequencies)
    frequencies = torch.tensor(rotary.frequencies, dtype=torch.float32)
    angles = torch.arange(start, start + len(x))[:, None, None] * frequencies
    cos, sin = angles.cos() * rotary.magnitude, angles.sin() * rotary.magnitude
    first = torch.arange(pairs) * (2 if rotary.adjacent else 1)
    second = first + (1 if rotary.adjacent else pairs)
    turned = heads.clone()
    turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
    turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return turned.flatten(1)
