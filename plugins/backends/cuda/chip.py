"""What kernels need to know about the GPU that they are made for."""

from attrs import frozen

OLDEST = 80


@frozen
class Chip:
    capability: int
    """The compute capability, such as 89 for 8.9."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block can have."""

    @property
    def has_pdl(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90

    @property
    def has_wgmma(self) -> bool:
        """Whether it has `wgmma`, which later chips dropped."""
        return self.capability == 90

    @property
    def target(self) -> str:
        return f"sm_{self.capability}{'a' if self.has_wgmma else ''}"
