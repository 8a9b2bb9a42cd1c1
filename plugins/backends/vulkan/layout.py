"""Translates formats into the terms of kernels/strips.glsl and kernels/entries.glsl."""

from functools import lru_cache

from attrs import frozen

from magnitude.api import (
    FLOAT_BYTES,
    PAGE_ENTRIES,
    BlockFormat,
    Factor,
    FloatFormat,
    Format,
    KVCache,
    KVFormat,
    State,
    Tensor,
    UnsupportedError,
    Window,
    bucket,
    ceil_div,
    round_up,
)

from .source import Code, call, member

STRIP_ROWS, UNIT = 8, 32
_NO_FACTOR = call("Factor", member("K", "none"), 0, 0, 0, False, 0.0)
_NO_TABLE = call("uvec4", 0)


@frozen
class Layout:
    code: Code
    unit_words: int
    """The words that a `Unit` must have room for."""
    strip_bytes: int


def layout_of(tensor: Tensor) -> Layout:
    return _layout(tensor.format, tensor.columns)


def strips(tensor: Tensor) -> int:
    """The number of strips in each of the tensor's matrices."""
    return ceil_div(tensor.shape[-2], STRIP_ROWS)


def packed_bytes(tensor: Tensor) -> int:
    return tensor.rows // tensor.shape[-2] * strips(tensor) * layout_of(tensor).strip_bytes


@lru_cache(256)
def _layout(format: Format, columns: int) -> Layout:
    units = ceil_div(columns, UNIT)
    if isinstance(format, FloatFormat):
        main = 8 * format.block_bytes
        codes = member("K", format.kind), main, 0, 0.0, False, _NO_TABLE, UNIT, 1, 0, 0
        ends = [units * STRIP_ROWS * main] * 4
        return Layout(
            call("Layout", *codes, _NO_FACTOR, _NO_FACTOR, units, *ends), main, 4 * ends[0]
        )
    if any(size % UNIT and size != UNIT // 2 for size in (format.group, format.block)):
        raise UnsupportedError(
            f"the vulkan backend has no kernel for {format.name}, "
            f"with blocks of {format.block} and groups of {format.group}"
        )
    bits, zero, step, table = _levels(format)
    main, groups = 1 << bits.bit_length() - 1, 2 if format.group < UNIT else 1
    factors = [factor for factor in (format.scale, format.minimum) if factor]
    group_bits = bucket(groups * sum(map(_group_bits, factors)))
    float_bits = bucket(8 * sum(FLOAT_BYTES[factor.kind] for factor in factors))
    blocks = ceil_div(units * UNIT, format.block)
    ends, words = [], 0
    for plane_bits in (units * UNIT * main, units * UNIT * (bits - main), units * group_bits):
        ends.append(words := words + round_up(plane_bits * STRIP_ROWS, 256) // 32)
    ends.append(words + round_up(blocks * float_bits * STRIP_ROWS, 256) // 32)
    code = call(
        "Layout",
        member("K", "none"),
        *(main, bits - main, zero, table is not None),
        table or _NO_TABLE,
        *(format.block, groups, group_bits, float_bits),
        *(_factor(format.scale, step), _factor(format.minimum, 1)),
        *(units, *ends),
    )
    return Layout(code, max(main, 4), 4 * ends[-1])


def _levels(format: BlockFormat) -> tuple[int, float, int, Code | None]:
    """A code's bits; the zero and the step of its levels if they are even, or else their table."""
    codes, table = format.codes, format.codes.table
    if not table:
        return (
            (8, codes.zero - 128.0, 1, None)
            if codes.bits > 6
            else (codes.bits, 1.0 * codes.zero, 1, None)
        )
    step = table[1] - table[0]
    if step and all(level == table[0] + step * code for code, level in enumerate(table)):
        return codes.bits, -table[0] / step, step, None
    packed = sum(level % 256 << 8 * code for code, level in enumerate(table))
    return codes.bits, 0.0, 1, call("uvec4", *(packed >> 32 * i & 2**32 - 1 for i in range(4)))


def _group_bits(factor: Factor) -> int:
    return max(bucket(factor.groups.bits), 4) if factor.groups else 0


def _factor(factor: Factor | None, step: int) -> Code:
    if factor is None:
        return _NO_FACTOR
    sizes = 8 * FLOAT_BYTES[factor.kind], _group_bits(factor)
    zero, gain = factor.groups.zero if factor.groups else 0, factor.sign * 2.0**factor.exponent
    return call("Factor", member("K", factor.kind), *sizes, zero, factor.e4m3_groups, gain * step)


class Entries:
    """A layer's cache in one format."""

    def __init__(self, cache: KVCache, kv: KVFormat) -> None:
        self.key_bits, self.value_bits = kv.key_bits, kv.value_bits_in(cache)
        self.own_key = round_up(cache.key_dim - cache.latent * cache.value_dim, UNIT)
        self.mixed = round_up(cache.value_dim, UNIT)
        self.scored = self.own_key + cache.latent * self.mixed
        """`own_key`, `mixed` and `scored` count numbers, with their padding."""
        self.window = cache.retention.tokens if isinstance(cache.retention, Window) else 0
        cells = self.mixed * self.value_bits // 128, self.own_key * self.key_bits // 128
        self.head_bytes = PAGE_ENTRIES * (16 * sum(cells) + (8 if kv.key_bits < 16 else 0))
        self.code = call(
            "Cache",
            *(cache.heads, cache.key_dim, cache.value_dim, self.key_bits, self.value_bits),
            *(cache.latent, cache.every, self.window, *cells, self.head_bytes, self.scored // 8),
        )


def state_bytes(state: State, kv: KVFormat) -> int:
    """One layer's part of a page."""
    if isinstance(state, KVCache):
        return state.heads * Entries(state, kv).head_bytes
    return round_up(4 * state.size, 128)
