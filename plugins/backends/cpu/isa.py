"""The instruction sets that there are kernels for."""

import ctypes
import os
import sys
from collections.abc import Collection
from functools import cache

from attrs import frozen

from magnitude.api import OptionError, notice


@frozen
class Isa:
    name: str
    macros: frozenset[str]
    """What the compiler defines on a CPU that has it."""
    lanes: int
    registers: int
    only: tuple[str, ...] = ()
    """Compiler flags that keep a more capable CPU to this set, when it is forced."""


_AVX2 = frozenset({"__AVX2__", "__FMA__", "__F16C__"})
_AVX512 = frozenset({"__AVX512F__", "__AVX512BW__", "__AVX512VL__"})
PORTABLE = Isa("portable", frozenset(), lanes=4, registers=16)
_VNNI = Isa("avx512", _AVX2 | _AVX512 | {"__AVX512VNNI__"}, lanes=16, registers=32)
AMX = Isa("amx", _VNNI.macros | {"__AMX_INT8__"}, lanes=16, registers=32)
BEST_FIRST = (
    AMX,
    _VNNI,
    Isa("avx512bw", _AVX2 | _AVX512, lanes=16, registers=32, only=("-mno-avx512vnni",)),
    Isa(
        "avxvnni",
        _AVX2 | {"__AVXVNNI__"},
        lanes=8,
        registers=16,
        only=("-march=haswell", "-mavxvnni"),
    ),
    Isa("avx2", _AVX2, lanes=8, registers=16, only=("-march=haswell",)),
    Isa("neon", frozenset({"__aarch64__", "__ARM_FEATURE_DOTPROD"}), lanes=4, registers=32),
    PORTABLE,
)


def supported(macros: Collection[str]) -> list[Isa]:
    present = (isa for isa in BEST_FIRST if isa.macros.issubset(macros))
    return [isa for isa in present if isa is not AMX or _amx_is_granted()]


@cache
def _amx_is_granted() -> bool:
    """Linux wants to be asked first. No other system has been tried."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    if sys.platform == "linux" and not ctypes.CDLL(None).syscall(
        arch_prctl, request_permission, tile_data
    ):
        return True
    notice("This system does not grant the CPU's matrix unit (AMX): prompts will be slower.")
    return False


def choose_isa(macros: Collection[str]) -> Isa:
    usable = {isa.name: isa for isa in supported(macros)}
    if wanted := os.environ.get("MAGNITUDE_CPU_ISA"):
        if wanted not in usable:
            raise OptionError(
                f"MAGNITUDE_CPU_ISA is {wanted!r}, but this CPU runs {', '.join(usable)}"
            )
        return usable[wanted]
    best = next(iter(usable.values()))
    if best is PORTABLE:
        notice("This CPU has neither AVX2 nor Arm dot products: using slow, portable kernels.")
    return best
