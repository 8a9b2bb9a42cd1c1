"""The types that describe a weight format as data. Formats are added in `plugins/quantizers`.

A quantizer plugin says where a format keeps each bit; it writes no decoder. `decode` interprets a
description with numpy, and a backend compiles the same description into a native repacker.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Literal

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
FloatKind = Literal["f32", "f16", "bf16"]
FactorKind = FloatKind | Literal["e8m0"]
FLOAT_BYTES: dict[FactorKind, int] = {"f32": 4, "f16": 2, "bf16": 2, "e8m0": 1}


@frozen
class FloatFormat:
    """Plain little-endian floats."""

    name: str
    kind: FloatKind

    @property
    def block(self) -> int:
        return 1

    @property
    def block_bytes(self) -> int:
        return FLOAT_BYTES[self.kind]

    def decode(self, raw: Bytes) -> Floats:
        """[rows, row bytes] -> [rows, columns]."""
        return _floats(raw, self.kind)


@frozen
class Run:
    """For i < count, `width` bits of byte `byte + i`, from bit `shift` up, are bits `into` and up
    of element `first + i`."""

    first: int
    count: int
    byte: int
    shift: int
    width: int
    into: int = 0


@frozen(cache_hash=True)  # it may have hundreds of runs, and serve tens of thousands of tensors
class Field:
    """Small integers scattered over a block: each is (its gathered bits XOR `flip`) - `zero`.

    Two's complement bytes are `flip=128, zero=128`.
    """

    runs: tuple[Run, ...]
    zero: int = 0
    flip: int = 0
    table: tuple[int, ...] = ()
    """A lookup table for codes of up to 4 bits, with entries, from -128 to 127."""

    @cached_property
    def bits(self) -> int:
        return max(run.into + run.width for run in self.runs)

    @cached_property
    def count(self) -> int:
        return max(run.first + run.count for run in self.runs)

    def gather(self, blocks: Bytes) -> NDArray[np.int16]:
        """[blocks, block bytes] -> [blocks, count]."""
        bits = np.zeros((len(blocks), self.count), np.uint8)
        for run in self.runs:
            part = blocks[:, run.byte : run.byte + run.count] >> run.shift & (1 << run.width) - 1
            bits[:, run.first : run.first + run.count] |= part << run.into
        values = (bits ^ self.flip).astype(np.int16) - np.int16(self.zero)
        return np.array(self.table, np.int16)[values] if self.table else values


@frozen
class Factor:
    """One float at `byte` of each block, times an integer for each group if `groups` is given."""

    byte: int
    kind: FactorKind = "f16"
    groups: Field | None = None
    sign: int = 1
    exponent: int = 0
    """The factor is also multiplied by `sign` * 2 ** `exponent`."""
    e4m3_groups: bool = False
    """The groups' 7 bits are an E4M3 float without its sign, rather than an integer."""

    def gather(self, blocks: Bytes) -> Floats:
        """[blocks, block bytes] -> [blocks, groups or 1]."""
        raw = blocks[:, self.byte : self.byte + FLOAT_BYTES[self.kind]]
        value: Floats
        if self.kind == "e8m0":  # in one step, since 2 ** 128 alone would overflow
            value = np.ldexp(np.float32(self.sign), raw.astype(np.int32) - 127 + self.exponent)
        else:
            value = _floats(raw, self.kind) * np.float32(self.sign * 2.0**self.exponent)
        if self.groups is None:
            return value
        groups = self.groups.gather(blocks)
        if self.e4m3_groups:  # the same bits in a half are 2 ** 8 times too small
            return value * ((groups << 7).view(np.float16).astype(np.float32) * np.float32(256))
        return value * groups.astype(np.float32)


@frozen
class BlockFormat:
    """Blocks of integer codes along a row: value = scale * code + minimum."""

    name: str
    block_bytes: int
    codes: Field
    scale: Factor
    minimum: Factor | None = None

    @property
    def block(self) -> int:
        """Values in a block."""
        return self.codes.count

    @property
    def group(self) -> int:
        """Consecutive values that share a scale and a minimum."""
        return self.block // (self.scale.groups.count if self.scale.groups else 1)

    def decode(self, raw: Bytes) -> Floats:
        """[rows, row bytes] -> [rows, columns]."""
        blocks = raw.reshape(-1, self.block_bytes)
        codes = self.codes.gather(blocks).reshape(len(blocks), self.block // self.group, self.group)
        values = codes * self.scale.gather(blocks)[..., None]
        if self.minimum:
            values += self.minimum.gather(blocks)[..., None]
        return values.reshape(len(raw), raw.shape[1] // self.block_bytes * self.block)


Format = FloatFormat | BlockFormat


@frozen
class Encoder:
    """Makes a format from floats: [rows, columns] -> [rows, row bytes]."""

    format: BlockFormat
    encode: Callable[[Floats], Bytes]
    version: int = 1
    """The version of `encode`. Raise it on a change, so that cached results are made again."""


@frozen
class Conversion:
    """A stored type that is not a `Format`. It becomes one as it loads, so no backend sees it."""

    name: str
    decode: Callable[[Bytes], Floats]
    """[rows, row bytes] -> [rows, columns]."""
    encoder: Encoder | None = None
    """Requantizes the values. Without one, or if a row is not whole blocks, they stay float32."""


@frozen
class Recipe:
    """A value of `--quantize`."""

    name: str
    choose: Callable[[int, bool], Encoder | None]
    """(columns, whether the matrix is sensitive) -> its encoder, or None to leave it as it is."""
    automatic: bool = False
    """Whether `--quantize auto` picks this recipe."""


def _floats(raw: Bytes, kind: FloatKind) -> Floats:
    raw = np.ascontiguousarray(raw)
    if kind == "bf16":
        return (raw.view("<u2").astype(np.uint32) << np.uint32(16)).view(np.float32)
    return raw.view("<f2" if kind == "f16" else "<f4").astype(np.float32)
