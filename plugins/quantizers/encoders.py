"""`--quantize`: the encoders that make a format from floats, and the recipes that pick them.

Groups are laid out as columns, [group, groups], so that numpy's sums and maxima run along long
contiguous rows. A search tries a few grids, refits each by weighted least squares, and keeps the
best for every group. Large weights count for more, since they matter more to the model's output.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from magnitude.api import (
    BlockFormat,
    Bytes,
    CheckpointError,
    Encoder,
    Factor,
    Field,
    Floats,
    Recipe,
)

from .ggml_formats import Q4_K, Q5_0, Q6_K, Q8_0

# Any larger could overflow a 16-bit scale; trained weights are far smaller.
_LARGEST_WEIGHT = 2.0**17
_NEGLIGIBLE = np.float32(1e-30)
# How far, in steps, a group's lowest and highest weights lie outside a trial grid. Below a half, so
# that no code needs clipping.
_OVERHANGS = tuple((below, above) for below in (-0.3, 0.05, 0.4) for above in (-0.3, 0.05, 0.4))


def encode_q8_0(weights: Floats) -> Bytes:
    groups = _columns(weights, Q8_0)
    peak = np.maximum(groups.max(axis=0), -groups.min(axis=0))
    blocks = _empty_blocks(Q8_0, weights)
    scale = _store(Q8_0.scale, peak / np.float32(127), blocks)
    return _finish(Q8_0, groups, scale, blocks, len(weights))


def encode_q5_0(weights: Floats) -> Bytes:
    return _encode_symmetric(Q5_0, weights, stretches=(-0.8, -0.4, 0.0, 0.4))


def encode_q6_k(weights: Floats) -> Bytes:
    return _encode_symmetric(Q6_K, weights, stretches=(-1.2, -0.9, -0.6, -0.3, 0.0, 0.3, 0.6))


def encode_q4_k(weights: Floats) -> Bytes:
    assert Q4_K.minimum
    groups = _columns(weights, Q4_K)
    top = _limits(Q4_K.codes)[1]
    importance = _importance(groups)
    total = importance.sum(axis=0)
    mean = _ratio(_dot(importance, groups), total)
    floor = np.minimum(groups.min(axis=0), np.float32(0))  # minimums cannot be positive
    span = groups.max(axis=0) - floor
    unit = (groups - floor) * _ratio(np.float32(1), span)
    centred = groups - mean

    scale = span / np.float32(top)
    mean_code = _ratio(mean - floor, scale)
    best = np.zeros_like(span)
    codes, weighted = np.empty_like(groups), np.empty_like(groups)
    for below, above in _OVERHANGS:
        np.multiply(unit, np.float32(top + below + above), out=codes)
        codes -= np.float32(below)
        np.rint(codes, out=codes)
        np.multiply(codes, importance, out=weighted)
        code_sum = weighted.sum(axis=0)
        centre = _ratio(code_sum, total)
        covariance = _dot(weighted, centred)
        slope = _ratio(covariance, _dot(weighted, codes) - code_sum * centre)
        explained = slope * covariance
        better = (explained > best) & (slope > 0) & (mean <= slope * centre)
        better &= slope <= span  # a flat group's variance is only rounding noise
        for kept, new in ((best, explained), (scale, slope), (mean_code, centre)):
            np.copyto(kept, new, where=better)

    blocks = _empty_blocks(Q4_K, weights)
    scale = _store(Q4_K.scale, scale, blocks)
    # Fitted after the scale is rounded, the minimum makes up for part of that rounding.
    minimum = np.minimum(mean - scale * mean_code, np.float32(0))
    groups -= _store(Q4_K.minimum, minimum, blocks)
    return _finish(Q4_K, groups, scale, blocks, len(weights))


def _encode_symmetric(format: BlockFormat, weights: Floats, stretches: Sequence[float]) -> Bytes:
    groups = _columns(weights, format)
    low, high = _limits(format.codes)
    least, most = groups.min(axis=0), groups.max(axis=0)
    # The codes reach one further below zero than above, so the largest weight goes there.
    peak = np.where(most > -least, most, least)
    unit = groups * _ratio(np.float32(1), peak)
    importance = _importance(unit)

    scale, best = np.full_like(peak, 1 / low), np.zeros_like(peak)
    codes, weighted = np.empty_like(groups), np.empty_like(groups)
    for stretch in stretches:
        np.multiply(unit, np.float32(low - stretch), out=codes)
        np.rint(codes, out=codes).clip(low, high, out=codes)
        np.multiply(codes, importance, out=weighted)
        product = _dot(weighted, unit)
        slope = _ratio(product, _dot(weighted, codes))
        explained = slope * product
        np.copyto(scale, slope, where=explained > best)
        np.maximum(best, explained, out=best)

    blocks = _empty_blocks(format, weights)
    scale = _store(format.scale, scale * peak, blocks)
    return _finish(format, groups, scale, blocks, len(weights))


def _columns(weights: Floats, format: BlockFormat) -> Floats:
    if not max(weights.max(initial=0), -weights.min(initial=0)) <= _LARGEST_WEIGHT:
        problem = "too large to quantize" if np.isfinite(weights).all() else "NaN or infinite"
        raise CheckpointError(f"some weights are {problem}")
    return weights.reshape(-1, format.group).T.copy()


def _importance(groups: Floats) -> Floats:
    importance = np.abs(groups)
    importance += importance.mean(axis=0)
    return importance


def _dot(left: Floats, right: Floats) -> Floats:
    sums: Floats = np.einsum("ij,ij->j", left, right)
    return sums


def _ratio(above: Floats | np.float32, below: Floats) -> Floats:
    """above / below, or 0 where below is."""
    divisor: Floats = np.where(np.abs(below) > _NEGLIGIBLE, below, np.float32(np.inf))
    return np.asarray(above / divisor, np.float32)


def _limits(field: Field) -> tuple[int, int]:
    return -field.zero, (1 << field.bits) - 1 - field.zero


def _empty_blocks(format: BlockFormat, weights: Floats) -> Bytes:
    return np.zeros((weights.size // format.block, format.block_bytes), np.uint8)


def _store(factor: Factor, values: Floats, blocks: Bytes) -> Floats:
    """Write one value for each group. Returns them as a decoder will see them."""
    values = values * np.float32(factor.sign)
    if factor.groups:
        low, high = _limits(factor.groups)
        values = values.reshape(len(blocks), factor.groups.count)
        unit = _half(np.abs(values).max(axis=1, keepdims=True) / np.float32(high))
        multiples = np.rint(values * _ratio(np.float32(1), unit)).clip(low, high)
        _scatter(factor.groups, multiples, blocks)
        values = unit
    blocks[:, factor.byte : factor.byte + 2] = values.astype("<f2").reshape(-1, 1).view(np.uint8)
    return factor.gather(blocks).ravel()


def _half(values: Floats) -> Floats:
    """Round up to 16 bits: tiny units are coarse there, and rounding down would clip."""
    rounded = values.astype(np.float16)
    rounded.view(np.uint16)[rounded < values] += 1
    return rounded.astype(np.float32)


def _finish(format: BlockFormat, groups: Floats, scale: Floats, blocks: Bytes, rows: int) -> Bytes:
    """Round `groups`, in place, to the stored scales, and write the codes."""
    field = format.codes
    groups *= _ratio(np.float32(1), scale)
    np.rint(groups, out=groups).clip(*_limits(field), out=groups)
    codes = groups.astype(np.int8).T.reshape(len(blocks), format.block)
    _scatter(field, codes, blocks)
    return blocks.reshape(rows, -1)


def _scatter(field: Field, values: Floats | NDArray[np.int8], blocks: Bytes) -> None:
    """The inverse of `Field.gather`, into bits that are still zero."""
    bits = values.astype(np.int8, order="C").view(np.uint8)
    bits += field.zero
    bits ^= field.flip
    for run in field.runs:
        part = bits[:, run.first : run.first + run.count]
        if run.width < 8:
            part = part >> np.uint8(run.into)
            part &= (1 << run.width) - 1
            part *= 1 << run.shift
        blocks[:, run.byte : run.byte + run.count] |= part


EIGHT_BITS = Encoder(Q8_0, encode_q8_0)
_Q6_K = Encoder(Q6_K, encode_q6_k)
_Q5_0 = Encoder(Q5_0, encode_q5_0)
_Q4_K = Encoder(Q4_K, encode_q4_k)


def _first_that_fits(columns: int, *encoders: Encoder) -> Encoder | None:
    return next((encoder for encoder in encoders if columns % encoder.format.block == 0), None)


def _eight_bits(columns: int, sensitive: bool) -> Encoder | None:
    return _first_that_fits(columns, EIGHT_BITS)


def _four_bits(columns: int, sensitive: bool) -> Encoder | None:
    if sensitive:
        return _first_that_fits(columns, _Q6_K, EIGHT_BITS)
    return _first_that_fits(columns, _Q4_K, _Q5_0)


RECIPES = (Recipe("q8_0", _eight_bits, automatic=True), Recipe("q4_k", _four_bits))
