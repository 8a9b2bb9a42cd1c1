"""Parses one GGUF file's header. Every count is bounded before anything is allocated for it."""

import struct
from math import prod
from typing import Any, NamedTuple

from attrs import frozen

from magnitude.checkpoint.files import MAX_HEADER_BYTES, DataFile, Extent, check_shape, quoted
from magnitude.errors import CheckpointError

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MAX_KEYS = 1 << 16
_MAX_TENSORS = 1 << 18
_MAX_NAME_BYTES = 1 << 16
_MAX_DIMENSIONS = 4
_MAX_NESTING = 4
_MAX_ARRAY_ITEMS = 1 << 22  # in all; the largest vocabularies, with merges, need about a third
_READ_AHEAD = 1 << 20

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class TensorType(NamedTuple):
    name: str
    block: int
    block_bytes: int


# This is enough to find a tensor's bytes; quantizer plugins decode them. The `gguf` package has
# such a table too, but importing it would slow every start.
TENSOR_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    9: TensorType("Q8_1", 32, 36),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    15: TensorType("Q8_K", 256, 292),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    23: TensorType("IQ4_XS", 256, 136),
    24: TensorType("I8", 1, 1),
    25: TensorType("I16", 1, 2),
    26: TensorType("I32", 1, 4),
    27: TensorType("I64", 1, 8),
    28: TensorType("F64", 1, 8),
    29: TensorType("IQ1_M", 256, 56),
    30: TensorType("BF16", 1, 2),
    34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),
    39: TensorType("MXFP4", 32, 17),
    40: TensorType("NVFP4", 64, 36),
    41: TensorType("Q1_0", 128, 18),
    42: TensorType("Q2_0", 64, 18),
    43: TensorType("F8_E4M3", 1, 1),
}


@frozen(eq=False)
class Header:
    file: DataFile
    metadata: dict[str, Any]
    extents: list[Extent]


def read_header(file: DataFile) -> Header:
    file.refuse_impostor()
    cursor = _Cursor(file)
    _check_version(cursor)
    tensor_count = cursor.count("tensors", _MAX_TENSORS)
    metadata: dict[str, Any] = {}
    for _ in range(cursor.count("metadata keys", _MAX_KEYS)):
        key = cursor.name()
        if key in metadata:
            raise file.damaged(f"the key {quoted(key)} appears twice")
        metadata[key] = cursor.values(cursor.number("I"), 1, key)[0]
    entries = [_read_entry(cursor) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise file.damaged(f"general.alignment must be a power of two, not {quoted(alignment)}")
    start = cursor.position + -cursor.position % alignment
    for entry in entries:
        if entry.offset % alignment:
            raise file.damaged(f"tensor {quoted(entry.name)} is not aligned to {alignment} bytes")
    extents = [Extent(e.name, e.shape, e.type, start + e.offset, e.size) for e in entries]
    return Header(file, metadata, extents)


def _check_version(cursor: "_Cursor") -> None:
    path = cursor.file.path
    start = cursor.take(min(len(MAGIC), cursor.file.size))
    if not MAGIC.startswith(start):
        raise CheckpointError(f"{path} is not a GGUF file: it starts with {start!r}")
    raw = cursor.take(4)
    version = int.from_bytes(raw, "little")
    if int.from_bytes(raw, "big") in _VERSIONS:
        raise CheckpointError(f"{path} is big-endian; only little-endian GGUF files are read")
    if version not in _VERSIONS:
        raise CheckpointError(f"{path} is GGUF version {version}; only versions 2 and 3 are read")


def _read_entry(cursor: "_Cursor") -> Extent:
    """The offset is still relative to the start of the data."""
    file, name = cursor.file, cursor.name()
    rank = cursor.number("I")
    if rank > _MAX_DIMENSIONS:
        raise file.damaged(f"tensor {quoted(name)} claims {rank:,} dimensions")
    shape = cursor.numbers("Q", rank)[::-1]
    check_shape(file, name, shape)
    number, offset = cursor.number("I"), cursor.number("Q")
    if number not in TENSOR_TYPES:
        return Extent(name, shape, f"GGUF_{number}", offset, 0)  # refused later, with any others
    kind = TENSOR_TYPES[number]
    if prod(shape[-1:]) % kind.block:
        raise file.damaged(
            f"rows of tensor {quoted(name)}, shaped {shape}, "
            f"are not whole {kind.name} blocks of {kind.block}"
        )
    return Extent(name, shape, kind.name, offset, prod(shape) // kind.block * kind.block_bytes)


class _Cursor:
    """Walks the start of a file, reading more of it as needed."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.position = 0
        self._data = bytearray()
        self._items_left = _MAX_ARRAY_ITEMS

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        self._load(self.position)
        return bytes(self._data[start : self.position])

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def count(self, what: str, limit: int) -> int:
        count = self.number("Q")
        if count > limit:
            raise self.file.damaged(f"its header claims {count:,} {what}")
        return count

    def name(self) -> str:
        raw = self.take(self.count("bytes in a name", _MAX_NAME_BYTES))
        try:
            return raw.decode()
        except UnicodeDecodeError as error:
            raise self.file.damaged(f"the name {quoted(raw)} is not UTF-8") from error

    def values(self, kind: int, count: int, key: str, depth: int = 0) -> list[Any]:
        if kind in _SCALARS:
            return list(self.numbers(_SCALARS[kind], count))
        if kind == _STRING:
            return self._strings(count)
        if kind != _ARRAY:
            raise self.file.damaged(f"the key {quoted(key)} has the unknown value type {kind}")
        if depth == _MAX_NESTING or count > _MAX_KEYS:
            raise self.file.damaged(f"the key {quoted(key)} nests too many arrays")
        return [self._array(key, depth + 1) for _ in range(count)]

    def _array(self, key: str, depth: int) -> list[Any]:
        kind, count = self.number("I"), self.number("Q")
        self._items_left -= count + 32  # even an empty array takes time to walk
        if self._items_left < 0:
            raise self.file.damaged(f"its header claims {count:,} items in {quoted(key)}")
        return self.values(kind, count, key, depth)

    def _strings(self, count: int) -> list[str]:
        """Vocabularies make this the hot loop of a start, so it calls no method of its own."""
        data, end, loaded = self._data, self.position, len(self._data)
        length_at = struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = end + 8
            if start > loaded:
                loaded = self._load(start)
            end = start + length_at(data, end)[0]
            if end > loaded:
                loaded = self._load(end)
            # Published files have stray bytes in descriptions and in tokens that are never used.
            strings.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def _load(self, end: int) -> int:
        loaded = len(self._data)
        if end > loaded:
            if end > MAX_HEADER_BYTES:
                raise self.file.damaged(f"its header claims to be over {end:,} bytes long")
            stop = max(end, min(end + _READ_AHEAD, self.file.size))
            self._data += self.file.read(loaded, stop - loaded).data
        return len(self._data)
