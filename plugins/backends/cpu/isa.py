"""The instruction sets that there are kernels for."""

import os
from collections.abc import Collection

from attrs import frozen

from magnitude.api import OptionError, notice


@frozen
class Isa:
    name: str
    macros: frozenset[str]
    """What the compiler defines on a processor that has it."""
    lanes: int
    registers: int
    only: tuple[str, ...] = ()
    """Compiler flags that keep a more capable processor to this set, when it is forced."""


_AVX2 = frozenset({"__AVX2__", "__FMA__", "__F16C__"})
_AVX512 = frozenset({"__AVX512F__", "__AVX512BW__", "__AVX512VL__"})
PORTABLE = Isa("portable", frozenset(), lanes=4, registers=16)
BEST_FIRST = (
    Isa("avx512", _AVX2 | _AVX512 | {"__AVX512VNNI__"}, lanes=16, registers=32),
    Isa("avx512bw", _AVX2 | _AVX512, lanes=16, registers=32, only=("-march=skylake-avx512",)),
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
    return [isa for isa in BEST_FIRST if isa.macros.issubset(macros)]


def choose_isa(macros: Collection[str]) -> Isa:
    usable = {isa.name: isa for isa in supported(macros)}
    if wanted := os.environ.get("MAGNITUDE_CPU_ISA"):
        if wanted not in usable:
            raise OptionError(
                f"MAGNITUDE_CPU_ISA is {wanted!r}, but this processor runs {', '.join(usable)}"
            )
        return usable[wanted]
    best = next(iter(usable.values()))
    if best is PORTABLE:
        notice(
            "This processor has neither AVX2 nor Arm dot products: using slow, portable kernels."
        )
    return best
