"""Translates weight and cache formats into the terms of kernels/tile.cuh and kernels/entry.cuh."""

from collections.abc import Sequence
from functools import cache

from attrs import frozen

from magnitude.api import (
    FLOAT_BYTES,
    PAGE_ENTRIES,
    BlockFormat,
    Factor,
    Field,
    FloatFormat,
    Format,
    KVCache,
    KVFormat,
    State,
    Tensor,
    UnsupportedError,
    Window,
    ceil_div,
    round_up,
)

from .source import Code, member, struct

TILE_ROWS, TILE_COLUMNS = 16, 256


@frozen
class Tile:
    code: Code
    """The `Format` in tile.cuh."""
    nbytes: int
    group: int = 0
    """The columns that share a scale, or 0 for a matrix of floats."""
    has_minimum: bool = False
    """Whether its levels need one as int8."""
    has_table: bool = False

    @property
    def registers(self) -> int:
        """About how many registers a lane needs to hold one tile."""
        return self.nbytes // 128 + 6


@cache
def tile_of(format: Format) -> Tile:
    if isinstance(format, FloatFormat):
        code = struct("Format", main=16, block=TILE_COLUMNS, group=64)
        return Tile(code, 2 * TILE_ROWS * TILE_COLUMNS)
    block, group = min(format.block, TILE_COLUMNS), min(format.group, 64)
    factors = [factor for factor in (format.scale, format.minimum) if factor]
    group_bits = sum(factor.groups.bits for factor in factors if factor.groups)
    if group < 16 or 64 % group or format.group % group or TILE_COLUMNS % block or (
        format.block % block or group_bits > 16
    ):  # fmt: skip
        raise UnsupportedError(
            f"the cuda backend has no kernel for {format.name}, "
            f"with blocks of {format.block} and groups of {format.group}"
        )
    bits, levels = _levels(format)
    main = 1 << bits.bit_length() - 1
    excess = _excess(format.codes)
    code = struct(
        "Format",
        main=main,
        rest=bits - main,
        **levels,
        excess=excess,
        block=block,
        group=group,
        **dict(zip(("scale", "minimum"), map(_factor, factors), strict=False)),
    )
    floats = TILE_ROWS * TILE_COLUMNS // block * sum(FLOAT_BYTES[f.kind] for f in factors)
    nbytes = 512 * bits + 64 * ceil_div(2 * 64 // group * group_bits, 16) + floats
    return Tile(code, nbytes, group, bool(format.minimum or excess), "table_low" in levels)


def _levels(format: BlockFormat) -> tuple[int, dict[str, int]]:
    """The bits that a code takes in a tile, and the fields that say what it stands for."""
    codes = format.codes
    bits = 8 if codes.bits == 7 else codes.bits
    if not (table := codes.table):
        return bits, {"zero": codes.zero, "step": 1}
    step = table[1] - table[0]
    if all(level == table[0] + step * code for code, level in enumerate(table)):
        return bits, {"zero": -table[0], "step": step}
    packed = int.from_bytes(bytes(level + 128 for level in table), "little")
    return 4, {"step": 1, "table_low": packed % 2**64, "table_high": packed >> 64}


def _excess(codes: Field) -> int:
    lowest, highest = -codes.zero, 2**codes.bits - 1 - codes.zero
    return 0 if codes.table else max(highest - 127, 0) + min(lowest + 128, 0)


def int8_shared_bytes(tiles: Sequence[Tile], strips: int, tokens: int) -> int:
    """The size of `Int8Sums::Shared`, for a block with so many strips in all."""
    parts = 2 if any(tile.group == 16 for tile in tiles) else 1
    minima = parts if any(tile.has_minimum for tile in tiles) else 0
    return strips * (2048 + 256 * (parts + minima)) + tokens * (388 + (16 << minima))


def _factor(factor: Factor) -> Code:
    return struct(
        "Factor",
        kind=member("Kind", factor.kind),
        bits=factor.groups.bits if factor.groups else 0,
        zero=factor.groups.zero if factor.groups else 0,
        e4m3=factor.e4m3_groups,
        sign=factor.sign,
        exponent=factor.exponent,
    )


def strips(weight: Tensor) -> int:
    """The number of strips in each of the weight's matrices."""
    return ceil_div(weight.shape[-2], TILE_ROWS)


def tiles_across(weight: Tensor) -> int:
    return ceil_div(weight.columns, TILE_COLUMNS)


def packed_bytes(weight: Tensor) -> tuple[int, int]:
    """The bytes of the weight's tiles, and of the peaks after them."""
    count = weight.rows // weight.shape[-2] * strips(weight)
    return count * tiles_across(weight) * tile_of(weight.format).nbytes, count * TILE_ROWS * 4


class Entries:
    """A layer's cache in one format."""

    def __init__(self, cache: KVCache, kv: KVFormat) -> None:
        value_bits = kv.value_bits_in(cache)
        own_key_dim = cache.key_dim - (cache.value_dim if cache.latent else 0)
        value_bytes = round_up(ceil_div(cache.value_dim * value_bits, 8), 32)
        key_bytes = round_up(own_key_dim * kv.key_bits // 8, 32)
        self.window = cache.retention.tokens if isinstance(cache.retention, Window) else 0
        self.quantized = kv.key_bits < 16
        self.value_bytes, self.entry_bytes = value_bytes, value_bytes + key_bytes
        self.head_bytes = PAGE_ENTRIES * (self.entry_bytes + 4 * self.quantized)
        self.query_bytes = (self.entry_bytes if cache.latent else key_bytes) + 16
        self.partial_floats = value_bytes * 8 // value_bits + 4
        self.code = struct(
            "Cache",
            heads=cache.heads,
            key_dim=cache.key_dim,
            value_dim=cache.value_dim,
            key_bits=kv.key_bits,
            value_bits=value_bits,
            latent=cache.latent,
            every=cache.every,
            window=self.window,
        )


def state_bytes(state: State, kv: KVFormat) -> int:
    """One layer's part of a page."""
    if isinstance(state, KVCache):
        return state.heads * Entries(state, kv).head_bytes
    return round_up(4 * state.size, 128)
