"""MLX's quantized layers: 32-bit words of codes, whose width only the settings give."""

from functools import cache
from math import gcd

import numpy as np
from attrs import evolve

from magnitude.api import (
    BlockFormat,
    Bytes,
    CheckpointError,
    Config,
    Conversion,
    Factor,
    Field,
    FloatKind,
    StoredTensor,
    UnsupportedError,
)

from . import fp4, fp8
from .encoders import EIGHT_BITS
from .ggml_formats import FLOATS, packed
from .scales import interleave, misfit

_BLOCKS = (32, 128)
"""The shortest that backends take, and the longest worth a kernel of its own."""


def joined(
    weight: StoredTensor, scales: StoredTensor, biases: StoredTensor | None, settings: Config
) -> StoredTensor:
    """`settings` are the layer's own."""
    mode = "affine" if biases else settings.text("mode", default="affine")
    bits, group = settings.count("bits"), settings.count("group_size")
    *leading, words = weight.shape
    columns = words * 32 // bits
    codes = evolve(weight, shape=(*leading, columns))
    if words * 32 % (bits * group) or scales.shape != (*leading, columns // group):
        raise CheckpointError(
            f"{weight.name}, of shape {weight.shape}, and its scales, of shape {scales.shape}, "
            f"are not {bits}-bit codes in groups of {group}, as the model's settings say"
        )
    match mode, bits, scales.type:
        case "affine", _, _ if 2 <= bits <= 8 and group % 8 == 0:
            if biases is None:
                raise CheckpointError(f"{weight.name} has scales but no biases")
            return _affine(codes, scales, biases, bits, group)
        case "mxfp4", 4, "U8":
            return fp4.mxfp4(codes, scales)
        case "nvfp4", 4, "U8":
            return fp4.nvfp4(codes, scales, None)
        case "mxfp8", 8, "U8":
            return fp8.scaled(evolve(codes, type="F8_E4M3"), scales, [(1, group)])
    raise UnsupportedError(
        f"{weight.name} is in the unsupported MLX mode {mode[:40]!r}, "
        f"with {bits} bits, groups of {group} and {scales.type} scales"
    )


def _affine(
    codes: StoredTensor, scales: StoredTensor, biases: StoredTensor, bits: int, group: int
) -> StoredTensor:
    if biases.shape != scales.shape:
        raise misfit(codes.name, codes.shape, biases)
    if odd := next((t for t in (scales, biases) if t.type not in FLOATS), None):
        raise UnsupportedError(f"{odd.name} has the unsupported type {odd.type}")
    shortest, longest = _BLOCKS
    block = gcd(group, longest)
    format = _affine_format(bits, block, FLOATS[scales.type].kind, FLOATS[biases.type].kind)

    def read(start: int, stop: int) -> Bytes:
        factors = interleave(scales.shape[-1], scales.read(start, stop), biases.read(start, stop))
        by_group = factors.reshape(stop - start, scales.shape[-1], -1)
        by_block = np.repeat(by_group, group // block, axis=1)
        return interleave(codes.shape[-1] // block, by_block, codes.read(start, stop))

    size = codes.nbytes + scales.nbytes + biases.nbytes
    usable = format if block >= shortest else Conversion(format.name, format.decode, EIGHT_BITS)
    return StoredTensor(codes.name, codes.shape, format.name, read, size, usable)


@cache
def _affine_format(bits: int, block: int, scale: FloatKind, bias: FloatKind) -> BlockFormat:
    """The scale, the bias, then the codes."""
    bias_byte = FLOATS[scale.upper()].block_bytes
    start = bias_byte + FLOATS[bias.upper()].block_bytes
    codes = Field(packed(start, block, bits))
    size = start + block * bits // 8
    return BlockFormat(f"MLX{bits}", size, codes, Factor(0, scale), Factor(bias_byte, bias))
