"""Stored types without block scales, converted on load: integers, F64 and unscaled FP8."""

from functools import partial

import numpy as np

from magnitude.api import Bytes, CheckpointError, Conversion, Floats

from . import fp8

_EXACT_IN_FLOAT32 = 1 << 24


def _integers(dtype: str, raw: Bytes) -> Floats:
    values = np.ascontiguousarray(raw).view(dtype)
    largest = max(int(values.max(initial=0)), -int(values.min(initial=0)))
    if largest > _EXACT_IN_FLOAT32:
        raise CheckpointError(f"integers as large as {largest:,} are not exact in float32")
    return values.astype(np.float32)


def _doubles(raw: Bytes) -> Floats:
    return np.ascontiguousarray(raw).view("<f8").astype(np.float32)


CONVERSIONS = (
    *(
        Conversion(f"{sign}{8 * size}", partial(_integers, f"<{sign.lower()}{size}"))
        for sign in "IU"
        for size in (1, 2, 4, 8)
    ),
    Conversion("F64", _doubles),
    *fp8.UNSCALED,
)
