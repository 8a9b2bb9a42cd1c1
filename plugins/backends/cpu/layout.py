"""Translates a weight format into the parameters of kernels/tile.h and kernels/pack.c."""

from functools import cache

from attrs import astuple

from magnitude.api import BlockFormat, Factor, Field, FloatFormat, Format, UnsupportedError

from .compiler import Parameter, Source
from .memory import round_up

CHUNK = 32
_KINDS = {"f32": 0, "f16": 1, "bf16": 2}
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
        "FILE_CODE_ZERO": format.codes.zero,
    }
    for name, factor in _factors(format):
        parameters |= {
            f"{name}_KIND": _KINDS[factor.kind],
            f"{name}_SIGN": factor.sign,
            f"{name}_BITS": factor.groups.bits if factor.groups else 0,
            f"{name}_ZERO": factor.groups.zero if factor.groups else 0,
        }
    return parameters


def pack_source(format: Format) -> Source:
    parameters = dict(tile_parameters(format))
    if isinstance(format, BlockFormat):
        parameters |= {"FILE_BLOCK_BYTES": format.block_bytes, **_field("CODE", format.codes)}
        for name, factor in _factors(format):
            parameters |= {f"{name}_BYTE": factor.byte, **_field(name, factor.groups or Field(()))}
    return Source.of("pack", **parameters)


def tiles_across(format: Format, columns: int) -> int:
    width = max(format.block, CHUNK)
    return round_up(columns, width) // width


def activation_bytes(floats: bool, columns: int) -> int:
    """The size of one token's `Activations` in kernels/activations.h."""
    return round_up(columns, CHUNK) // CHUNK * (4 * CHUNK if floats else CHUNK + 16)


def _factors(format: BlockFormat) -> tuple[tuple[str, Factor], ...]:
    return ("SCALE", format.scale), ("MINIMUM", format.minimum or _ABSENT)


def _field(name: str, field: Field) -> dict[str, Parameter]:
    return {f"{name}_RUNS": tuple(map(astuple, field.runs)), f"{name}_FLIP_IN_FILE": field.flip}
