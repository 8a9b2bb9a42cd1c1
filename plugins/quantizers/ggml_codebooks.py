"""GGML types whose codes stand for several values at once, rewritten with one code a value.

The IQ types index a codebook of 4 or 8 values, but all its entries are made of a few levels, so a
3- or 4-bit table holds every value exactly. TQ1_0 packs five base-3 digits into a byte.

Each function here maps [blocks, stored bytes] to [blocks, rewritten bytes]; a block has 256 values.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from magnitude.api import BlockFormat, Bytes, Checkpoint, Factor, Field, Run, StoredTensor

from .ggml_formats import packed

Integers = NDArray[Any]

_IQ2_LEVELS = (8, 25, 43, 0, -8, -25, -43, 0)
# In eighths: -1, 0 or 1, plus an eighth, or minus an eighth where the top bit is set.
_IQ1_LEVELS = (-7, 1, 9, 0, -9, -1, 7, 0)
_IQ3_XXS_SIZES = (4, 12, 20, 28, 36, 44, 52, 62)
_IQ3_S_SIZES = (1, 3, 5, 7, 9, 11, 13, 15)

_BYTES = np.arange(256, dtype=np.uint8)
_BITS = np.unpackbits(_BYTES[:, None], axis=1, bitorder="little")
# Where seven signs are stored, the eighth makes the number of negative values even.
_WITH_EIGHTH_SIGN = (_BYTES & 0x7F | (_BITS[:, :7].sum(axis=1) & 1) << 7).astype(np.uint8)
_SIGNS_ATOP_NIBBLES = (_BITS.astype(np.uint32) << np.arange(3, 32, 4)).sum(axis=1).astype("<u4")
# A byte is a fraction of 256, whose base-3 digits follow the point.
_DIGITS = ((np.arange(256)[:, None] * 3 ** np.arange(5) % 256 * 3) >> 8).astype(np.uint8)


def expand_codebooks(checkpoint: Checkpoint) -> Checkpoint:
    expanded = {
        name: _expanded(tensor)
        for name, tensor in checkpoint.tensors.items()
        if tensor.type in _TYPES and not tensor.format
    }
    return evolve(checkpoint, tensors={**checkpoint.tensors, **expanded})


def _expanded(tensor: StoredTensor) -> StoredTensor:
    stored_bytes, rewrite, format = _TYPES[tensor.type]
    row_bytes = tensor.shape[-1] // format.block * format.block_bytes

    def read(start: int, stop: int) -> Bytes:
        blocks = tensor.read(start, stop).reshape(-1, stored_bytes)
        return rewrite(blocks).reshape(stop - start, row_bytes)

    return evolve(tensor, read=read, format=format)


def _iq2_xxs(blocks: Bytes) -> Bytes:
    words = _words(blocks[:, 2:], "<u4")
    indices = np.ascontiguousarray(words[:, ::2]).view(np.uint8)
    signs, scales = _signs_and_scales(words[:, 1::2])
    return _join(blocks[:, :2], scales, _codebook("IQ2_XXS").take(indices), signs)


def _iq2_xs(blocks: Bytes) -> Bytes:
    words = _words(blocks[:, 2:66], "<u2")
    sizes, signs = _codebook("IQ2_XS").take(words & 511), _WITH_EIGHTH_SIGN.take(words >> 9)
    return _join(blocks[:, :2], _split(blocks[:, 66:], 4, 2), sizes, signs)


def _iq2_s(blocks: Bytes) -> Bytes:
    sizes = _codebook("IQ2_S").take(_indices(blocks[:, 2:34], _split(blocks[:, 66:74], 2, 4)))
    return _join(blocks[:, :2], _split(blocks[:, 74:], 4, 2), sizes, blocks[:, 34:66])


def _iq3_xxs(blocks: Bytes) -> Bytes:
    signs, scales = _signs_and_scales(_words(blocks[:, 66:], "<u4"))
    sizes = _codebook("IQ3_XXS").take(blocks[:, 2:66])
    return _join(blocks[:, :2], scales, sizes.view("<u4") | _SIGNS_ATOP_NIBBLES.take(signs))


def _iq3_s(blocks: Bytes) -> Bytes:
    high = np.unpackbits(blocks[:, 66:74], axis=1, bitorder="little")
    sizes = _codebook("IQ3_S").take(_indices(blocks[:, 2:66], high))
    codes = sizes.view("<u4") | _SIGNS_ATOP_NIBBLES.take(blocks[:, 74:106])
    return _join(blocks[:, :2], _split(blocks[:, 106:], 4, 2), codes)


def _iq1_s(blocks: Bytes) -> Bytes:
    words = _words(blocks[:, 34:], "<u2")
    levels = _codebook("IQ1_S").take(_indices(blocks[:, 2:34], _split(words, 3, 4)))
    lowered = np.repeat((words >> 15).astype(np.uint8) * np.uint8(0xFF), 4, axis=1)
    return _join(blocks[:, :2], words >> 12 & 7, levels, lowered)


def _iq1_m(blocks: Bytes) -> Bytes:
    nibbles, words = _split(blocks[:, 32:48], 4, 2), _words(blocks[:, 48:], "<u2")
    levels = _codebook("IQ1_M").take(_indices(blocks[:, :32], nibbles & 7))
    top = (words >> 12).astype(np.uint8)  # the block's float is spread over these nibbles
    overall = top[:, ::2] | top[:, 1::2] << 4
    return _join(overall, _split(words, 3, 4), levels, (nibbles >> 3) * np.uint8(0xFF))


def _tq1_0(blocks: Bytes) -> Bytes:
    """Each run of bytes holds all its first digits, then all its second digits, and so on."""
    runs = [
        _DIGITS[:, digit].take(blocks[:, start:stop])
        for start, stop, count in ((0, 32, 5), (32, 48, 5), (48, 52, 4))
        for digit in range(count)
    ]
    a, b, c, d = np.split(np.concatenate(runs, axis=1), 4, axis=1)
    return np.concatenate([blocks[:, 52:], a | b << 2 | c << 4 | d << 6], axis=1)


@cache
def _codebook(type: str) -> Integers:
    """Each entry as 16 bits that hold its values' ranks among the levels, lowest bits first."""
    import gguf  # slow to import, and most models never need it

    quant = getattr(gguf.quants, type)
    quant.init_grid()
    entries = quant.grid.reshape(quant.grid_shape)
    ranks = np.searchsorted(np.unique(entries), entries)
    words: Integers = (ranks << np.arange(0, 16, 16 // entries.shape[1])).sum(axis=1).astype("<u2")
    return words


def _words(raw: Bytes, dtype: str) -> Integers:
    return np.ascontiguousarray(raw).view(dtype)


def _split(words: Integers, width: int, count: int) -> Bytes:
    """The lowest `count` numbers of `width` bits in each word, in order."""
    numbers = np.empty((len(words), words.shape[1] * count), np.uint8)
    for index in range(count):
        numbers[:, index::count] = words >> index * width & (1 << width) - 1
    return numbers


def _indices(low: Bytes, high: Integers) -> Integers:
    return high.astype(np.uint16) << 8 | low


def _signs_and_scales(words: Integers) -> tuple[Bytes, Integers]:
    return _WITH_EIGHTH_SIGN.take(_split(words, 7, 4)), words >> 28


def _join(overall: Integers, scales: Integers, *codes: Integers) -> Bytes:
    """A stored scale of n stands for 2n + 1."""
    parts = [overall, (2 * scales + 1).astype(np.uint8), *(part.view(np.uint8) for part in codes)]
    return np.concatenate(parts, axis=1)


def _format(name: str, group: int, levels: tuple[int, ...], exponent: int) -> BlockFormat:
    """A 16-bit float, a byte for each group, then the codes: nibbles, or two bits and then one."""
    groups = 256 // group
    start = 2 + groups
    if len(levels) == 16:
        codes, size = packed(start, 256, 4), 128
    else:
        codes, size = packed(start, 256, 2) + packed(start + 64, 256, 1, into=2), 96
    scale = Factor(0, groups=Field((Run(0, groups, 2, 0, 5),)), exponent=exponent)
    return BlockFormat(name, start + size, Field(codes, table=levels), scale)


def _signed(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes, *(-size for size in sizes))


_TERNARY = Field(tuple(Run(64 * plane, 64, 2, 2 * plane, 2) for plane in range(4)), zero=1)
_TYPES: dict[str, tuple[int, Callable[[Bytes], Bytes], BlockFormat]] = {
    "IQ1_S": (50, _iq1_s, _format("IQ1_S", 32, _IQ1_LEVELS, -3)),
    "IQ1_M": (56, _iq1_m, _format("IQ1_M", 16, _IQ1_LEVELS, -3)),
    "IQ2_XXS": (66, _iq2_xxs, _format("IQ2_XXS", 32, _IQ2_LEVELS, -3)),
    "IQ2_XS": (74, _iq2_xs, _format("IQ2_XS", 16, _IQ2_LEVELS, -3)),
    "IQ2_S": (82, _iq2_s, _format("IQ2_S", 16, _IQ2_LEVELS, -3)),
    "IQ3_XXS": (98, _iq3_xxs, _format("IQ3_XXS", 32, _signed(_IQ3_XXS_SIZES), -2)),
    "IQ3_S": (110, _iq3_s, _format("IQ3_S", 32, _signed(_IQ3_S_SIZES), 0)),
    "TQ1_0": (54, _tq1_0, BlockFormat("TQ1_0", 66, _TERNARY, Factor(0))),
}
"""The size of a stored block, how to rewrite it, and the format of the result."""
