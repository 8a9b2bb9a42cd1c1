"""Writes a kernel: a few calls of the templates in kernels/, each for its own range of blocks.

Only numbers, and names that this package chose, become source text. Addresses are arguments, so
all the layers that have one shape share one kernel.
"""

import math
from collections.abc import Callable, Hashable, Sequence

from attrs import Factory, define, frozen

from magnitude.api import UnsupportedError


class Code(str):
    """Text that this package wrote."""


Argument = Code | int | float | None
Blocks = Callable[[int], int]
"""Gives the blocks that a section needs, for the most rows in a step."""


def literal(value: Argument) -> str:
    if isinstance(value, Code):
        return value
    if value is None:
        return "nullptr"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        if not math.isfinite(value):
            raise UnsupportedError(f"a setting of the model is {value}")
        return f"float({value.hex()})"
    return f"{value:d}" + ("ull" if value >= 2**31 else "")


def struct(name: str, /, **fields: Argument) -> Code:
    """Fields come in the order of their declaration. Those left out are zero."""
    return Code(f"{name}{{{', '.join(f'.{k} = {literal(v)}' for k, v in fields.items())}}}")


def member(enumeration: str, name: str) -> Code:
    if not (name.isascii() and name.isidentifier()):
        raise UnsupportedError(f"the cuda backend has no {enumeration} named {name!r}")
    return Code(f"{enumeration}::{name}")


def instance(name: str, *parameters: Argument) -> Code:
    return Code(f"{name}<{', '.join(map(literal, parameters))}>" if parameters else name)


def call(function: str, *arguments: Argument) -> Code:
    return Code(f"{function}({', '.join(map(literal, arguments))})")


BLOCK, BLOCKS = Code("block"), Code("blocks")
"""A block's number within its section, and how many the section has."""


@frozen
class Source:
    name: str
    text: str
    threads: int
    shared_bytes: int = 0
    pdl: bool = False
    """Whether it uses programmatic dependent launch, and so may start before the previous kernel
    ends. That hides the wait for a short decoding kernel. Prefill does without, since blocks that
    start early crowd onto whichever multiprocessors are free first."""
    separate_arguments: bool = False
    """Whether each word of its arguments is a parameter, rather than a field of the only one."""


@frozen(eq=False)
class Launch:
    source: Source
    addresses: Sequence[Hashable]
    """What each address among its arguments is of."""
    sections: Sequence[Blocks]


@define
class KernelWriter:
    name: str
    threads: int = 256
    blocks_together: int = 1
    """How many must fit on a multiprocessor, which limits their registers."""
    whole: Launch | None = None
    """Set by an op that brings a whole kernel, instead of writing a section."""
    _headers: set[str] = Factory(set)
    _addresses: dict[Hashable, int] = Factory(dict)
    _sections: list[tuple[Blocks, Sequence[str]]] = Factory(list)
    _shared_bytes: int = 0

    @property
    def empty(self) -> bool:
        return not self._sections

    def address(self, of: Hashable) -> Code | None:
        if of is None:
            return None
        return Code(f"arguments.addresses[{self._addresses.setdefault(of, len(self._addresses))}]")

    def section(
        self, headers: str, blocks: Blocks, *lines: str, shared_bytes: int = 0, first: bool = False
    ) -> None:
        """The blocks of a section that goes `first` start before those of the sections so far."""
        self._headers.update(headers.split())
        self._sections.insert(0 if first else len(self._sections), (blocks, lines))
        self._shared_bytes = max(self._shared_bytes, shared_bytes)

    def finish(self, pdl: bool) -> Launch:
        if self.whole:
            return self.whole
        lines = [
            f"constexpr int THREADS = {self.threads};",
            *(f'#include "{header}.cuh"' for header in sorted({"batch", *self._headers})),
            "struct Arguments {",
            "  const Batch *batch;",
            f"  Address addresses[{len(self._addresses)}];",
            f"  u64 first_blocks[{len(self._sections) + 1}];",
            "};",
            f"KERNEL(THREADS, {self.blocks_together}) {self.name}(const Arguments arguments) {{",
            "  [[maybe_unused]] const Batch &batch = *arguments.batch;",
        ]
        for index, (_, body) in enumerate(self._sections):
            lines += [
                f"  if (blockIdx.x < u32(arguments.first_blocks[{index + 1}])) {{",
                f"    const u64 *range = arguments.first_blocks + {index};",
                "    [[maybe_unused]] const int block = blockIdx.x - range[0];",
                "    [[maybe_unused]] const int blocks = range[1] - range[0];",
                *(f"    {line};" for line in body),
                "    return;",
                "  }",
            ]
        text = "\n".join([*lines, "}", ""])
        source = Source(self.name, text, self.threads, self._shared_bytes, pdl)
        return Launch(source, tuple(self._addresses), [blocks for blocks, _ in self._sections])
