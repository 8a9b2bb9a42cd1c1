"""Writes a kernel: the constants that a file in kernels/ expects, and perhaps a `main`.

Only numbers, and names that this package chose, become source text. Addresses are arguments, so
layers of one shape share a kernel. Whatever tuning changes is a specialization constant, so
candidates share their SPIR-V.
"""

import math
from collections.abc import Callable, Hashable, Sequence

from attrs import frozen

from magnitude.api import UnsupportedError

from .chip import Chip
from .commands import PUSHED_ADDRESSES

BATCH = "the step's description"
DIRECT_ADDRESSES = PUSHED_ADDRESSES - 1
_LARGEST_FLOAT = 3.4028234e38


class Code(str):
    """Text that this package wrote."""


Argument = Code | int | float


def literal(value: Argument) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        if not (math.isfinite(value) and abs(value) <= _LARGEST_FLOAT):
            raise UnsupportedError(f"a setting of the model is {value}")
        return f"{value:.9e}"
    return f"{value:d}" + ("u" if value >= 2**31 else "")


def call(function: str, *arguments: Argument) -> Code:
    """A call of a function, or the construction of a structure."""
    return Code(f"{function}({', '.join(map(literal, arguments))})")


def member(prefix: str, name: str) -> Code:
    if not (name.isascii() and name.isidentifier()):
        raise UnsupportedError(f"the vulkan backend has nothing named {name!r}")
    return Code(f"{prefix}_{name}")


@frozen
class Number:
    """Takes the place of an address among the arguments."""

    value: int


@frozen(cache_hash=True)
class Source:
    name: str
    text: str
    constants: tuple[int, ...]
    subgroup: int


@frozen(eq=False)
class Launch:
    source: Source
    addresses: Sequence[Hashable]
    """What each of its addresses is of."""
    blocks: Callable[[int], int]
    """Gives the blocks that it needs, for the most rows in a step."""


class Kernel:
    def __init__(self, name: str, chip: Chip, threads: int | None = None) -> None:
        self._name, self._subgroup = name, chip.subgroup
        self.threads = threads or chip.threads
        self._addresses: dict[Hashable, int] = {BATCH: 0}
        self._constants = {"THREADS": self.threads}
        self._defined: dict[str, Argument] = {
            "SUBGROUP": chip.subgroup,
            "HALF_ARITHMETIC": int(chip.half_arithmetic),
            "COOPERATIVE": int(chip.matrices is not None),
        }
        self._defined |= zip(("FRAGMENT_M", "FRAGMENT_N", "FRAGMENT_K"), chip.fragment, strict=True)
        if chip.other_subgroups:
            del self._defined["SUBGROUP"]
            self.specialize(SUBGROUP=chip.subgroup)

    def address(self, of: Hashable) -> Code:
        index = self._addresses.setdefault(of, len(self._addresses))
        if index < DIRECT_ADDRESSES:
            return Code(f"arguments.at[{index}]")
        return Code(f"InAddresses(arguments.at[{DIRECT_ADDRESSES}]).at[{index - DIRECT_ADDRESSES}]")

    def define(self, **values: Argument | None) -> None:
        """None leaves a name undefined."""
        self._defined |= {name: value for name, value in values.items() if value is not None}

    def point(self, **places: Hashable) -> None:
        self.define(**{name: self.address(of) for name, of in places.items() if of is not None})

    def specialize(self, **values: int) -> None:
        self._constants |= values

    def finish(
        self, blocks: Callable[[int], int], headers: Sequence[str] = (), main: Sequence[str] = ()
    ) -> Launch:
        lines = [
            "#version 460",
            *(f"#define {name} {literal(value)}" for name, value in self._defined.items()),
            # Constant 0 is the size of a block. Placeholders only have to make sizes positive.
            *(
                f"layout(constant_id = {index}) const int {name} = {_PLACEHOLDERS.get(name, 1)};"
                for index, name in enumerate(self._constants, 1)
            ),
            *(f'#include "{header}.glsl"' for header in headers or [self._name]),
            *main,
        ]
        constants = self.threads, *self._constants.values()
        source = Source(self._name, "\n".join([*lines, ""]), constants, self._subgroup)
        return Launch(source, tuple(self._addresses), blocks)


_PLACEHOLDERS = {"THREADS": 256, "SUBGROUP": 32, "ROWS": 1024, "TOKENS": 1024}
