"""How a weight format is held: its codes in MLX's order, and its factors without loss.

Codes lie end to end along a row, lowest bits first. Factors stay as compact as the file has them,
since decoding reads them all for every token. MLX's matmuls want a float32 scale and bias for each
group, which are multiplied out for a long step.
"""

from collections import defaultdict
from functools import cache, cached_property
from math import gcd
from typing import Any, Literal

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from magnitude.api import FLOAT_BYTES, BlockFormat, Bytes, Factor, Field, FloatKind, Format

UNIT = 32
"""So many codes are a whole number of words."""
_MLX_BITS = (2, 3, 4, 5, 6, 8)
_MLX_LARGEST_GROUP = 128
_MXFP4_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_STORED = {"f32": np.float32, "f16": np.float16, "bf16": np.uint16, "e8m0": np.uint8}
Parts = dict[str, NDArray[Any]]


@frozen
class Compact:
    """A factor: a float for each `block` values, times an integer or E4M3 for each `group`."""

    kind: FloatKind | Literal["e8m0"]
    block: int
    multiplier: float = 1.0
    group: int | None = None
    e4m3: bool = False
    wide: bool = False
    """Whether its integers do not fit a signed byte."""
    paired: bool = False
    """Whether they have four bits, and two share a byte."""

    def parts(self, name: str) -> dict[str, tuple[int, type]]:
        parts: dict[str, tuple[int, type]] = {name: (self.block, _STORED[self.kind])}
        if self.group:
            values = self.group * (1 + self.paired)
            parts[f"{name}_groups"] = values, np.int16 if self.wide else np.int8
        return parts


@frozen(cache_hash=True)
class Layout:
    """value = scale * (code - zero, or its entry in `table`) + minimum; or plain floats."""

    bits: int
    floats: FloatKind | None = None
    zero: int = 0
    table: tuple[int, ...] = ()
    scale: Compact | None = None
    minimum: Compact | None = None
    mode: Literal["affine", "mxfp4"] | None = None
    """How MLX's quantized matmuls read it, if they can."""
    ready: bool = False
    """Whether they can read it just as it is stored."""

    @property
    def group(self) -> int:
        """Consecutive values that share all their factors."""
        factors = [f.group or f.block for f in (self.scale, self.minimum) if f]
        return gcd(_MLX_LARGEST_GROUP, *factors)

    def shapes(self, columns: int) -> dict[str, tuple[int, type]]:
        """The length and type of a row in each array."""
        if self.floats:
            return {"codes": (columns, _STORED[self.floats])}
        shapes: dict[str, tuple[int, type]] = {"codes": (columns * self.bits // 32, np.uint32)}
        for name, factor in (("scale", self.scale), ("minimum", self.minimum)):
            for part, (values, dtype) in factor.parts(name).items() if factor else ():
                shapes[part] = columns // values, dtype
        return shapes

    def row_bytes(self, columns: int) -> int:
        return sum(n * np.dtype(dtype).itemsize for n, dtype in self.shapes(columns).values())


FLOAT32 = Layout(32, "f32", ready=True)


@cache
def layout_of(format: Format, columns: int) -> Layout:
    if columns % UNIT:
        return FLOAT32
    if not isinstance(format, BlockFormat):
        return FLOAT32 if format.kind == "f32" else Layout(16, format.kind)
    codes, scale = format.codes, _compact(format.scale, format)
    minimum = _compact(format.minimum, format) if format.minimum else None
    if codes.table:
        table = tuple(codes.table[code - codes.zero] for code in range(2**codes.bits))
        layout = Layout(codes.bits, table=table, scale=scale, minimum=minimum)
        fits = (table, scale, minimum) == (_MXFP4_TABLE, Compact("e8m0", UNIT, 0.5), None)
        return evolve(layout, mode="mxfp4", ready=True) if fits else layout
    layout = Layout(codes.bits, zero=codes.zero, scale=scale, minimum=minimum)
    if codes.bits not in _MLX_BITS or layout.group % UNIT:
        return layout
    ready = scale == minimum == Compact("f32", layout.group) and not codes.zero
    return evolve(layout, mode="affine", ready=ready)


def _compact(factor: Factor, format: BlockFormat) -> Compact:
    compact = Compact(factor.kind, format.block, factor.sign * 2.0**factor.exponent)
    if not (groups := factor.groups):
        return compact
    wide = not groups.table and (groups.zero > 128 or 2**groups.bits - groups.zero > 128)
    paired = groups.bits <= 4 and not (groups.zero or groups.table or groups.count % 2)
    group = format.block // groups.count
    return evolve(compact, group=group, e4m3=factor.e4m3_groups, wide=wide, paired=paired)


def repacked(format: Format, layout: Layout, raw: Bytes) -> Parts:
    """Stored rows -> the same rows of each array."""
    if layout == FLOAT32:
        return {"codes": format.decode(raw)}
    if layout.floats:
        return {"codes": np.ascontiguousarray(raw).view(_STORED[layout.floats])}
    assert isinstance(format, BlockFormat)
    blocks = raw.reshape(-1, format.block_bytes)
    parts: Parts = {"codes": _shuffle(format.codes)(blocks).reshape(len(raw), -1).view(np.uint32)}
    factors = ("scale", format.scale, layout.scale), ("minimum", format.minimum, layout.minimum)
    for name, factor, compact in factors:
        if factor and compact:
            floats = blocks[:, factor.byte : factor.byte + FLOAT_BYTES[factor.kind]]
            parts[name] = np.ascontiguousarray(floats).view(_STORED[factor.kind])
            if factor.groups:
                own = factor.groups.gather(blocks)
                parts[f"{name}_groups"] = own[:, ::2] | own[:, 1::2] << 4 if compact.paired else own
    return {name: part.reshape(len(raw), -1) for name, part in parts.items()}


@frozen(slots=False)
class _Shuffle:
    """Moves a block's code bits into MLX's order a byte at a time, without widening them."""

    field: Field

    @cached_property
    def _terms(self) -> list[tuple[NDArray[np.intp], Bytes, Bytes, Bytes]]:
        """Each new byte is the OR of a few (old byte >> right << left) & mask."""
        bits = self.field.bits
        masks: list[dict[tuple[int, int], int]] = [
            defaultdict(int) for _ in range(self.field.count * bits // 8)
        ]
        for run in self.field.runs:
            for element in range(run.count):
                for bit in range(run.width):
                    byte, to = divmod((run.first + element) * bits + run.into + bit, 8)
                    masks[byte][run.byte + element, to - run.shift - bit] |= 1 << to
        table = np.zeros((max(map(len, masks)), 4, len(masks)), np.intp)
        for byte, moves in enumerate(masks):
            for term, ((source, move), mask) in enumerate(moves.items()):
                table[term, :, byte] = source, max(-move, 0), 1 << max(move, 0), mask
        return [(t[0], t[1].astype("u1"), t[2].astype("u1"), t[3].astype("u1")) for t in table]

    @cached_property
    def _flips(self) -> Bytes:
        one = self.field.flip >> np.arange(self.field.bits) & 1
        return np.packbits(np.tile(one, self.field.count), bitorder="little")

    def __call__(self, blocks: Bytes) -> Bytes:
        result = np.tile(self._flips, (len(blocks), 1))
        for sources, right, times, mask in self._terms:
            part = blocks.take(sources, axis=1)
            if right.any():
                part >>= right
            part *= times
            part &= mask
            result ^= part
        return result


_shuffle = cache(_Shuffle)
