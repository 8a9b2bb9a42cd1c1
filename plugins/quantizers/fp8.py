"""8-bit floats. They are not evenly spaced, so they are scaled and then encoded afresh."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from magnitude.api import Bytes, Conversion, Floats, StoredTensor

from .encoders import EIGHT_BITS
from .scales import grid

TYPES = ("F8_E4M3", "F8_E5M2")


@cache
def _table(type: str) -> Floats:
    codes = np.arange(256, dtype=np.uint16)
    if type == "F8_E5M2":  # the upper byte of a half
        return (codes << 8).view(np.float16).astype(np.float32)
    halves = (codes & 0x80) << 8 | (codes & 0x7F) << 7
    values = halves.view(np.float16).astype(np.float32) * np.float32(256)
    values[[0x7F, 0xFF]] = np.nan
    return values


def _decode(type: str, raw: Bytes) -> Floats:
    return _table(type).take(raw)


UNSCALED = tuple(Conversion(type, partial(_decode, type), EIGHT_BITS) for type in TYPES)
_SCALED = {type: Conversion(type, lambda raw: raw.view("<f4"), EIGHT_BITS) for type in TYPES}


def scaled(
    weight: StoredTensor, scale: StoredTensor, tiles: Sequence[tuple[int, int]]
) -> StoredTensor:
    """An FP8 weight times its scales, whose rows read as float32."""
    scales = grid(weight.name, weight.shape, scale, tiles)
    columns = weight.shape[-1]

    def read(start: int, stop: int) -> Bytes:
        values = _decode(weight.type, weight.read(start, stop))
        factors = np.repeat(scales.rows(start, stop), min(scales.tile[1], columns), axis=1)
        with np.errstate(all="ignore"):  # the encoder reports values that are not finite
            values *= factors[:, :columns]
        return values.view(np.uint8)

    size = weight.nbytes + scale.nbytes
    return StoredTensor(weight.name, weight.shape, weight.type, read, size, _SCALED[weight.type])
