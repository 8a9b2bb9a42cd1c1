"""Translates a weight format into the parameters of kernels/tile.h and kernels/pack.h."""

from functools import cache

from attrs import astuple

from magnitude.api import (
    BlockFormat,
    Factor,
    Field,
    FloatFormat,
    Format,
    Tensor,
    UnsupportedError,
    round_up,
)

from .compiler import Parameter, Source

CHUNK = 32
_KINDS = {"f32": 0, "f16": 1, "bf16": 2, "e8m0": 3}
_ABSENT = Factor(byte=0, sign=0)


@cache
def tile_parameters(format: Format) -> dict[str, Parameter]:
    if isinstance(format, FloatFormat):
        return {"FLOAT_KIND": _KINDS[format.kind]}
    if format.block % CHUNK or (format.group != 16 and format.group % CHUNK):
        raise UnsupportedError(
            f"the cpu backend has no kernel for {format.name}, "
            f"with blocks of {format.block} and groups of {format.group}"
        )
    parameters: dict[str, Parameter] = {
        "BLOCK": format.block,
        "GROUP": format.group,
        "BITS": format.codes.bits,
        "LEVEL_BITS": format.codes.bits,
        "LEVEL_ZERO": format.codes.zero,
    }
    if table := format.codes.table:
        lowest = min(table)
        parameters |= {
            "TABLE": tuple((level - lowest,) for level in table),
            "LEVEL_BITS": (max(table) - lowest).bit_length(),
            "LEVEL_ZERO": -lowest,
        }
    for name, factor in _factors(format):
        parameters |= {
            f"{name}_KIND": _KINDS[factor.kind],
            f"{name}_SIGN": factor.sign,
            f"{name}_EXPONENT": factor.exponent,
            f"{name}_E4M3": factor.e4m3_groups,
            f"{name}_BITS": factor.groups.bits if factor.groups else 0,
            f"{name}_ZERO": factor.groups.zero if factor.groups else 0,
        }
    return parameters


def pack_source(format: Format) -> Source:
    return Source.of("pack", **pack_parameters(format))


def pack_parameters(format: Format) -> dict[str, Parameter]:
    parameters = dict(tile_parameters(format))
    if isinstance(format, BlockFormat):
        parameters |= {"FILE_BLOCK_BYTES": format.block_bytes, **_field("CODE", format.codes)}
        for name, factor in _factors(format):
            parameters |= {f"{name}_BYTE": factor.byte, **_field(name, factor.groups or Field(()))}
    return parameters


def tiles_across(format: Format, columns: int) -> int:
    width = max(format.block, CHUNK)
    return round_up(columns, width) // width


def takes_floats(weight: Tensor) -> bool:
    return isinstance(weight.format, FloatFormat)


def suits_amx(weight: Tensor) -> bool:
    """Whether a span of kernels/matmul_amx.h holds whole tiles of it."""
    format = weight.format
    return isinstance(format, BlockFormat) and 16 * min(format.group, CHUNK) % format.block == 0


def activation_bytes(weight: Tensor) -> int:
    """The size of one input vector as `Activations` in kernels/activations.h."""
    chunks = round_up(weight.columns, CHUNK) // CHUNK
    return chunks * (4 * CHUNK if takes_floats(weight) else CHUNK + 16)


def _factors(format: BlockFormat) -> tuple[tuple[str, Factor], ...]:
    return ("SCALE", format.scale), ("MINIMUM", format.minimum or _ABSENT)


def _field(name: str, field: Field) -> dict[str, Parameter]:
    return {f"{name}_RUNS": tuple(map(astuple, field.runs)), f"{name}_FLIP_IN_FILE": field.flip}
