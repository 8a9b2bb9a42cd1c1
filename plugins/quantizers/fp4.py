"""4-bit floats, joined with their scales into blocks without changing a value."""

from collections.abc import Callable
from functools import cache
from math import gcd

import numpy as np

from magnitude.api import (
    BlockFormat,
    Bytes,
    CheckpointError,
    Factor,
    Field,
    Run,
    StoredTensor,
)

from .ggml_formats import E2M1_DOUBLED, MXFP4, packed, stripes
from .scales import grid, interleave, misfit

MX_GROUP, NV_GROUP = 32, 16
# Every block repeats the tensor's own factor, which long blocks make cheap.
_LONGEST_BLOCK = 256
_NOT_A_NUMBER = 0x7F
_GGUF_BLOCK_BYTES, _GGUF_GROUPS = 36, 4

_MXFP4_IN_ORDER = BlockFormat("MXFP4", 17, Field(packed(1, 32, 4), table=E2M1_DOUBLED), MXFP4.scale)


def mxfp4(codes: StoredTensor, scale: StoredTensor) -> StoredTensor:
    """`codes` has its logical shape, and two neighbours in each byte."""
    _check_groups(codes, scale, MX_GROUP)

    def read(start: int, stop: int) -> Bytes:
        return interleave(scale.shape[-1], scale.read(start, stop), codes.read(start, stop))

    size = codes.nbytes + scale.nbytes
    return StoredTensor(codes.name, codes.shape, "MXFP4", read, size, _MXFP4_IN_ORDER)


def nvfp4(
    codes: StoredTensor, scale: StoredTensor, factor: StoredTensor | None, divides: bool = False
) -> StoredTensor:
    """`factor` multiplies, or divides, the whole tensor or each matrix of a stack."""
    _check_groups(codes, scale, NV_GROUP)

    def parts(start: int, stop: int) -> tuple[Bytes, Bytes]:
        groups = scale.read(start, stop)
        if ((groups >= _NOT_A_NUMBER) & (groups != 0x80)).any():  # 0x80 is minus zero
            raise CheckpointError(f"{scale.name} has scales that are negative or not numbers")
        return groups, codes.read(start, stop)

    return _joined(codes, parts, codes.nbytes + scale.nbytes, factor, divides, in_order=True)


def gguf_nvfp4(weight: StoredTensor, factor: StoredTensor | None) -> StoredTensor:
    def parts(start: int, stop: int) -> tuple[Bytes, Bytes]:
        blocks = weight.read(start, stop).reshape(stop - start, -1, _GGUF_BLOCK_BYTES)
        groups = blocks[..., :_GGUF_GROUPS]
        return groups * (groups != _NOT_A_NUMBER), blocks[..., _GGUF_GROUPS:]  # GGML reads it as 0

    return _joined(weight, parts, weight.nbytes, factor, divides=False, in_order=False)


def _joined(
    weight: StoredTensor,
    parts: Callable[[int, int], tuple[Bytes, Bytes]],
    size: int,
    factor: StoredTensor | None,
    divides: bool,
    in_order: bool,
) -> StoredTensor:
    format = _nvfp4_format(gcd(weight.shape[-1], _LONGEST_BLOCK), in_order)
    blocks = weight.shape[-1] // format.block
    factors = grid(weight.name, weight.shape, factor) if factor else None

    def read(start: int, stop: int) -> Bytes:
        values = factors.rows(start, stop) if factors else np.ones((stop - start, 1), np.float32)
        with np.errstate(all="ignore"):
            values = np.reciprocal(values) if divides else values
        if not np.isfinite(values).all():
            raise CheckpointError(f"the overall scale of {weight.name} is not a finite number")
        repeated = np.repeat(values.astype("<f4"), blocks, axis=1).view(np.uint8)
        return interleave(blocks, repeated, *parts(start, stop))

    size += factor.nbytes if factor else 0
    return StoredTensor(weight.name, weight.shape, "NVFP4", read, size, format)


@cache
def _nvfp4_format(block: int, in_order: bool) -> BlockFormat:
    """A float32, a byte for each group, then the codes."""
    groups = block // NV_GROUP
    start = 4 + groups
    codes = packed(start, block, 4) if in_order else stripes(start, 8, 4, elements=block)
    scale = Factor(0, "f32", Field((Run(0, groups, 4, 0, 7),)), exponent=-1, e4m3_groups=True)
    return BlockFormat("NVFP4", start + block // 2, Field(codes, table=E2M1_DOUBLED), scale)


def _check_groups(codes: StoredTensor, scale: StoredTensor, group: int) -> None:
    *leading, columns = codes.shape
    if columns % group or scale.shape != (*leading, columns // group):
        raise misfit(codes.name, codes.shape, scale)
