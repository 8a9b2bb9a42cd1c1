"""Ops with recurrent state, on spans of one length: inputs are [spans, tokens, width].

Each takes a state for every span. Besides its outputs, it returns every span's states after each of
`marks` tokens, the last of which is all of them.

In MLX an integer index launches a gather, while a slice or a split is free.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

import mlx.core as mx

from magnitude.api import ops

from .runtime import Runtime

Result = tuple[mx.array, list[list[mx.array]]]


def _kept(states: Sequence[mx.array]) -> list[list[mx.array]]:
    """Copies each span's states from [spans, ...] for each mark. A mere slice would keep the whole
    step's values alive."""
    spans = range(states[0].shape[0])
    return [[mx.contiguous(state[n : n + 1]).reshape(-1) for state in states] for n in spans]


def _weighted_sum(values: list[mx.array], weights: list[mx.array]) -> mx.array:
    return reduce(mx.add, map(mx.multiply, values, weights))


def convolution(
    runtime: Runtime, taps: mx.array, states: Sequence[mx.array], marks: Sequence[int], x: mx.array
) -> Result:
    (spans, tokens, width), count = x.shape, taps.shape[0]
    history = mx.concatenate([mx.stack(list(states)).reshape(spans, count - 1, width), x], 1)
    shifted = [history[:, tap : tap + tokens] for tap in range(count)]
    output = runtime.fused(_weighted_sum)(shifted, [taps[tap : tap + 1] for tap in range(count)])
    return output, _kept([history[:, mark : mark + count - 1] for mark in marks])


def scan(
    op: ops.Scan, states: Sequence[mx.array], marks: Sequence[int], a: mx.array, b: mx.array
) -> Result:
    """Both kinds are associative, so each round doubles the tokens that a row covers."""
    carry, join = (mx.multiply, mx.add) if op.kind == "linear" else (mx.add, mx.maximum)
    start = mx.stack(list(states))[:, None]
    after = mx.concatenate([join(carry(a[:, :1], start), b[:, :1]), b[:, 1:]], 1)
    reach, a = 1, a[:, 1:]
    while reach < b.shape[1]:
        later = join(carry(a, after[:, :-reach]), after[:, reach:])
        after = mx.concatenate([after[:, :reach], later], 1)
        reach, a = 2 * reach, carry(a[:, reach:], a[:, :-reach])
    output = mx.concatenate([start, after[:, :-1]], 1) if op.before else after
    return output, _kept([after[:, mark - 1 : mark] for mark in marks])


def gated_delta(
    op: ops.GatedDelta,
    states: Sequence[mx.array],
    marks: Sequence[int],
    qkv: mx.array,
    log_decay: mx.array,
    strength: mx.array,
) -> Result:
    spans, tokens, _ = qkv.shape
    size, split, share = op.key_dim, 2 * op.key_heads * op.key_dim, op.value_heads // op.key_heads

    def regrouped(x: mx.array, *heads: int) -> mx.array:
        """In MLX, consecutive value heads share a key head."""
        x = x.reshape(spans, tokens, *heads, -1).swapaxes(2, 3) if op.tiled else x
        return x.reshape(spans, tokens, op.value_heads, -1)

    both = qkv[..., :split].reshape(spans, tokens, 2, op.key_heads, size)
    both = mx.fast.rms_norm(both, None, 1e-6 / size)
    v, decay, strength = (
        regrouped(x, share, op.key_heads) for x in (qkv[..., split:], mx.exp(log_decay), strength)
    )
    q, k = both[:, :, 0] / size, both[:, :, 1] * size**-0.5
    inputs = q, k, v, decay.squeeze(-1), strength.squeeze(-1)
    outputs, kept = [], []
    # A span at a time, because states are too large to be worth joining and dividing.
    for span, state in enumerate(states):
        state, own = state.reshape(1, op.value_heads, op.value_dim, size), []
        for start, stop in pairwise([0, *marks]):
            q, k, v, decay, strength = (x[span : span + 1, start:stop] for x in inputs)
            output, state = mx.fast.gated_delta_update(q, k, v, decay, strength, state)
            outputs.append(output)
            own.append(state.reshape(-1))
        kept.append(own)
    return regrouped(mx.concatenate(outputs, 1), op.key_heads, share), kept
