"""Samples tokens on the device, by the rules of `RowSampling`."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from magnitude.api import NO_TOKEN, RowSampling

_BLOCK = 512


def sample(logits: mx.array, sampling: Sequence[RowSampling]) -> mx.array:
    def column(name: str) -> mx.array:
        return mx.array(np.array([[getattr(each, name)] for each in sampling], np.float32))

    # A sum is NaN if any term is, on every device.
    usable = ~mx.isnan(mx.maximum(logits, 0).sum(-1)) & ~mx.isposinf(logits.max(-1))
    if biases := [
        (row, *bias) for row, each in enumerate(sampling) for bias in each.biases.items()
    ]:
        rows, tokens, amounts = (mx.array(list(each)) for each in zip(*biases, strict=True))
        logits = logits.at[rows, tokens].add(amounts)
    if any(each.mask is not None for each in sampling):
        allowed = np.ones(logits.shape, np.uint8)
        for row, each in enumerate(sampling):
            allowed[row] = 1 if each.mask is None else each.mask
        logits = mx.where(mx.array(allowed), logits, -mx.inf)
    highest, sampled = logits.max(-1, keepdims=True), mx.argmax(logits, -1)
    if any(each.temperature for each in sampling):
        temperature, width = column("temperature"), logits.shape[1]
        weights = mx.exp((logits - highest) / mx.where(temperature > 0, temperature, 1))
        floor = column("min_p")
        if any(each.top_p < 1 or 0 < each.top_k < width for each in sampling):
            counts = mx.array([[min(each.top_k or width, width) - 1] for each in sampling])
            floor = mx.maximum(floor, _lightest_kept(weights, counts, column("top_p")))
        weights = mx.where(weights >= floor, weights, 0)
        ends = _running_sums(weights)
        passed = (ends > column("fraction") * ends[:, -1:]) & (weights > 0)
        drawn = passed.any(-1) & (temperature[:, 0] > 0)  # rounding may leave none passed
        sampled = mx.where(drawn, mx.argmax(passed.astype(mx.uint8), -1), sampled)
    return mx.where(usable & mx.isfinite(highest[:, 0]), sampled.astype(mx.int32), NO_TOKEN)


def _lightest_kept(weights: mx.array, last: mx.array, top_p: mx.array) -> mx.array:
    ordered = -mx.sort(-weights, -1)
    by_count = mx.take_along_axis(ordered, last, -1)
    ends = _running_sums(mx.where(ordered >= by_count, ordered, 0))
    needed = mx.minimum((ends < top_p * ends[:, -1:]).sum(-1, keepdims=True), last)
    return mx.where(top_p < 1, mx.take_along_axis(ordered, needed, -1), by_count)


def _running_sums(weights: mx.array) -> mx.array:
    """Sums in two levels, since a float32 total would stop growing by the lightest weights."""
    rows, width = weights.shape
    blocks = mx.pad(weights, [(0, 0), (0, -width % _BLOCK)]).reshape(rows, -1, _BLOCK)
    within = mx.cumsum(blocks, -1)
    before = mx.cumsum(within[..., -1:], 1, inclusive=False)
    return (before + within).reshape(rows, -1)[:, :width]
