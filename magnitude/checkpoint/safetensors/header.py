"""Parsing one safetensors file's header."""

import json
from collections import Counter
from math import prod
from typing import Any, TypeGuard

from magnitude.checkpoint.files import DataFile, Extent, check_shape, quoted
from magnitude.errors import CheckpointError

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_DIMENSIONS = 8
_TYPE_BITS = {
    name: bits
    for bits, names in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "U16 I16 F16 BF16",
        32: "U32 I32 F32",
        64: "U64 I64 F64 C64",
    }.items()
    for name in names.split()
}


def read_extents(file: DataFile) -> list[Extent]:
    file.refuse_impostor()
    start = file.read(0, 9).tobytes()
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{":
        raise CheckpointError(f"{file.path} is not a safetensors file: it starts with {start!r}")
    if length > _MAX_HEADER_BYTES:
        raise file.damaged(f"its header claims to be {length:,} bytes long")
    try:
        header = json.loads(file.read(8, length).tobytes().decode(), object_pairs_hook=_distinct)
    except (ValueError, RecursionError) as error:
        raise file.damaged(f"its header is not valid JSON: {error}") from error
    header.pop("__metadata__", None)
    return [_extent(file, name, entry, 8 + length) for name, entry in header.items()]


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"{quoted(repeated)} appears twice")
    return entries


def _extent(file: DataFile, name: str, entry: object, data_start: int) -> Extent:
    fields = entry if isinstance(entry, dict) else {}
    kind, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if not (
        isinstance(kind, str)
        and _are_counts(shape)
        and len(shape) <= _MAX_DIMENSIONS
        and _are_counts(offsets)
        and len(offsets) == 2
    ):
        raise file.damaged(f"tensor {quoted(name)} is described as {quoted(entry)}")
    check_shape(file, name, tuple(shape))
    if kind not in _TYPE_BITS:
        raise CheckpointError(
            f"{file.path}: tensor {quoted(name)} has the unknown type {quoted(kind)}"
        )
    size, bits = offsets[1] - offsets[0], _TYPE_BITS[kind]
    if size * 8 != prod(shape) * bits or prod(shape[-1:]) * bits % 8:
        raise file.damaged(f"tensor {quoted(name)}, {kind} {shape}, cannot take {size:,} bytes")
    return Extent(name, tuple(shape), kind, data_start + offsets[0], size)


def _are_counts(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 2**64 for n in value)
