"""What kernels need to know of a GPU."""

from typing import Literal

from attrs import evolve, frozen

from magnitude.api import Choice

from ..gpu import Space

Vendor = Literal["amd", "intel", "nvidia", "other"]
_LARGE_CORES = 32
"""An integrated GPU with this many, such as Strix Halo's, is a match for a discrete one."""


@frozen(kw_only=True)
class Chip:
    subgroup: int
    """Threads in a subgroup. A pipeline is held to this size, unless tuning chooses another."""
    other_subgroups: tuple[int, ...] = ()
    cores: int
    """Multiprocessors or compute units; a guess where the driver does not say."""
    shared_bytes: int
    most_threads: int
    half_arithmetic: bool
    matrices: tuple[int, int, int] | None
    """M, N and K of its cooperative matrices of 16-bit floats."""
    discrete: bool
    vendor: Vendor = "other"

    @property
    def ample_registers(self) -> bool:
        """Whether a thread can hold 128 sums beside their operands. On a Radeon, which keeps copies
        of each operand in several threads, half as many fit."""
        return self.vendor == "nvidia"

    @property
    def subgroup_space(self) -> Space:
        return {"subgroup": (self.subgroup, *self.other_subgroups)} if self.other_subgroups else {}

    def tuned(self, choice: Choice) -> "Chip":
        """The chip as a kernel sees it, after a choice from `subgroup_space`."""
        return evolve(self, subgroup=choice.get("subgroup", self.subgroup))

    @property
    def fragment(self) -> tuple[int, int, int]:
        """The shape of a fragment, as kernels/fragments.glsl describes it."""
        return self.matrices or (1, 4, 4)

    @property
    def team(self) -> int:
        return self.subgroup if self.matrices else 1

    @property
    def threads(self) -> int:
        """The threads in a block, for a kernel that has no reason to want another number."""
        return min(8 * self.subgroup, 256, self.most_threads)

    @property
    def max_rows(self) -> int:
        """Long steps take memory, and on a slow GPU they keep other requests waiting."""
        return 2048 if self._fast else 512

    @property
    def work_at_once(self) -> float:
        """Arithmetic operations in one submission. Drivers reset a GPU that takes about 2 seconds
        over one, and the slowest of each kind should need a quarter of that."""
        return 1.5e10 * self.cores if self._fast else 5e10

    @property
    def _fast(self) -> bool:
        return self.matrices is not None and (self.discrete or self.cores >= _LARGE_CORES)
