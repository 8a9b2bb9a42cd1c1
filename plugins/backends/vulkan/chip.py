"""What kernels need to know of a GPU."""

from attrs import frozen


@frozen(kw_only=True)
class Chip:
    subgroup: int
    """Threads in a subgroup. Every pipeline is held to this size."""
    cores: int
    """Multiprocessors or compute units; a guess where the driver does not say."""
    shared_bytes: int
    most_threads: int
    half_arithmetic: bool
    matrices: tuple[int, int, int] | None
    """M, N and K of its cooperative matrices of 16-bit floats."""
    discrete: bool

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
        return 2048 if self.discrete and self.matrices else 512

    @property
    def work_at_once(self) -> float:
        """Arithmetic operations in one submission. Drivers reset a GPU that takes about 2 seconds
        over one, and the slowest of each kind should need a quarter of that."""
        return 1.5e10 * self.cores if self.discrete and self.matrices else 5e10
