"""DFlash's backbone. Every layer takes its keys and values for earlier tokens from one projection
of the target's hidden states, and its queries from the block: the newest token, then masks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from magnitude.api import (
    CheckpointError,
    Draft,
    DraftSource,
    Floats,
    KVCache,
    Taps,
    Tensor,
    Value,
    Weights,
    apply,
    attention,
    block_draft,
    cache_write,
    concat,
    embed,
    linear,
    rms_norm,
    rope,
    target_taps,
)

from . import dflash2
from .settings import LayerKind, Settings, check_consistent, refuse

_PADDING = 0.001
"""The share by which converters pad or trim one vocabulary."""

_Function = Callable[[Value], Value]


def build(s: Settings, source: DraftSource) -> Draft:
    check_consistent(s, source.checkpoint)
    taps = target_taps(
        source,
        width=s.hidden_size,
        vocabulary=s.vocab_size,
        layers=s.target_layers,
        tapped=[tap for tap in s.taps if tap != -1],  # which is the embedding
        padding=_PADDING,
    )
    weights = source.weights
    top = _Parts(s, weights)
    streams = [*taps.layers, _scaled(embed(taps.embedding), taps.embedding_scale)]
    features = concat([streams[tap] for tap in s.taps])
    features = top.projection("fc", s.hidden_size, len(s.taps) * s.hidden_size)(features)
    features = top.norm(s.names.context_norm, s.hidden_size)(features)

    table = top.table(s.names.embedding) or taps.embedding
    x, context = _scaled(embed(table), s.embedding_scale or taps.embedding_scale), []
    for index, kind in enumerate(s.layers):
        layer = _Parts(s, weights, f"{s.names.layer}.{index}.")
        write, attend = layer.attention(kind)
        context.append(write(features))
        x += layer.sublayer(x, s.names.attention_norm, attend, s.names.attention_convolution)
        x += layer.sublayer(x, s.names.mlp_norm, layer.mlp, s.names.mlp_convolution)
    hidden = top.norm(s.names.final_norm, s.hidden_size)(x)

    head, ids = _head(top, taps, source)
    logits = _scaled(linear(hidden, head), s.logit_scale / (s.softcap or 1))
    logits = apply("tanh", logits) * s.softcap if s.softcap else logits
    block: dict[str, Any] = {
        "context": context,
        "masks": [s.mask] * (s.block - 1),
        "skips_first": s.skips_first,
    }
    if not s.refinements:
        return block_draft(weights, hidden, logits, ids=ids, **block)
    if ids:
        refuse(source.checkpoint, "a selector with a draft vocabulary")
    scores, tokens, confidence = dflash2.select(s, s.refinements, weights, hidden, logits)
    return Draft(tokens=tokens, scores=scores, confidence=confidence, **block)


def _scaled(x: Value, scale: float) -> Value:
    return x if scale == 1 else x * scale


def _head(top: "_Parts", taps: Taps, source: DraftSource) -> tuple[Tensor, Tensor | None]:
    """The matrix, and for a draft vocabulary, the target's id for each of its rows."""
    s, weights = top.settings, top.weights
    if "d2t" not in weights:
        return top.table(s.names.head) or taps.head, None
    (size, *_) = *weights.shape("d2t"), 0
    offsets = source.checkpoint.container != "gguf"

    def ids(stored: Floats) -> NDArray[Any]:
        tokens = stored + np.arange(size) * offsets
        if not ((tokens >= 0) & (tokens < taps.head.rows)).all():
            raise CheckpointError(f"d2t of {source.checkpoint.name} leaves the target's vocabulary")
        return tokens

    for name in source.checkpoint.tensors:
        if name.endswith("markov_w1.weight"):  # It takes the target's ids.
            rows = next(iter(weights.shape(name)), 0)
            target_taps(source, width=s.hidden_size, vocabulary=rows, padding=_PADDING)
    head = weights.matrix(f"{s.names.head}.weight", size, s.hidden_size, sensitive=True)
    return head, weights.tensor("d2t", size).computed(ids)


@frozen
class _Parts:
    """A layer's modules. Each takes its tensors once, since two graphs compute keys and values."""

    settings: Settings
    weights: Weights
    prefix: str = ""

    def attention(self, kind: LayerKind) -> tuple[_Function, _Function]:
        """What writes to the layer's cache, and what does so and then attends to it."""
        s, names, head_dim = self.settings, self.settings.names, self.settings.rotary.head_dim
        query = self.projection(names.query, s.heads * head_dim, s.hidden_size)
        key = self.projection(names.key, s.kv_heads * head_dim, s.hidden_size)
        value = self.projection(names.value, s.kv_heads * head_dim, s.hidden_size, sensitive=True)
        output = self.projection(names.attention_output, s.hidden_size, s.heads * head_dim)
        query_norm, key_norm = (self.norm(n, head_dim) for n in (names.query_norm, names.key_norm))
        cache = KVCache(s.kv_heads, head_dim, head_dim, kind.retention)

        def write(x: Value) -> Value:
            keys, values = key(x), value(x)
            return cache_write(rope(key_norm(keys), s.rotary), values, cache)

        def attend(x: Value) -> Value:
            queries, written = query(x), write(x)
            queries = rope(query_norm(queries), s.rotary)
            return output(attention(queries, written, reach="causal" if kind.causal else "span"))

        return write, attend

    def mlp(self, x: Value) -> Value:
        s = self.settings
        gate, up = (
            self.projection(n, s.intermediate_size, s.hidden_size)
            for n in (s.names.gate, s.names.up)
        )
        return self.projection(s.names.down, s.hidden_size, s.intermediate_size)(
            apply("silu", gate(x)) * up(x)
        )

    def sublayer(self, x: Value, norm: str, inner: _Function, kernel: tuple[str, str]) -> Value:
        s = self.settings
        x = self.norm(norm, s.hidden_size)(x)
        if not s.refinements:
            return inner(x)
        base, projection = (self.prefix + name for name in kernel)
        return dflash2.convolved(s.refinements, self.weights, base, projection, x, inner)

    def table(self, name: str) -> Tensor | None:
        if f"{name}.weight" not in self.weights:
            return None
        rows = self.settings.vocab_size or next(iter(self.weights.shape(f"{name}.weight")), 0)
        return self.weights.matrix(
            f"{name}.weight", rows, self.settings.hidden_size, sensitive=True
        )

    def norm(self, name: str, size: int) -> _Function:
        gain = self.weights.tensor(f"{self.prefix}{name}.weight", size)
        return lambda x: rms_norm(x, gain, self.settings.eps)

    def projection(self, name: str, rows: int, columns: int, sensitive: bool = False) -> _Function:
        weight = self.weights.matrix(f"{self.prefix}{name}.weight", rows, columns, sensitive)
        bias = self.weights.optional(f"{self.prefix}{name}.bias", rows)
        return lambda x: linear(x, weight, bias)
