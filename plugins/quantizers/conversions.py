"""Stored types that are not codes with a scale for each group."""

from functools import partial

import numpy as np

from magnitude.api import Bytes, CheckpointError, Conversion, Floats

from . import fp8
from .recipes import EIGHT_BITS

_EXACT_IN_FLOAT32 = 1 << 24
# Codebooks of vectors, and base-3 digits.
_DECODED_BY_GGUF = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0")


def _integers(dtype: str, raw: Bytes) -> Floats:
    values = np.ascontiguousarray(raw).view(dtype)
    largest = max(int(values.max(initial=0)), -int(values.min(initial=0)))
    if largest > _EXACT_IN_FLOAT32:
        raise CheckpointError(f"integers as large as {largest:,} are not exact in float32")
    return values.astype(np.float32)


def _doubles(raw: Bytes) -> Floats:
    return np.ascontiguousarray(raw).view("<f8").astype(np.float32)


def _with_gguf(name: str, raw: Bytes) -> Floats:
    import gguf  # slow to import, and most models never need it

    with np.errstate(all="ignore"):  # the encoder reports values that are not finite
        return np.asarray(gguf.dequantize(raw, gguf.GGMLQuantizationType[name]), np.float32)


CONVERSIONS = (
    *(
        Conversion(f"{sign}{8 * size}", partial(_integers, f"<{sign.lower()}{size}"))
        for sign in "IU"
        for size in (1, 2, 4, 8)
    ),
    Conversion("F64", _doubles),
    *fp8.UNSCALED,
    *(Conversion(name, partial(_with_gguf, name), EIGHT_BITS) for name in _DECODED_BY_GGUF),
)
