"""What kernels need to know about the GPU that they are made for."""

import os

from attrs import evolve, frozen

from magnitude.api import OptionError

IMITATION = "MAGNITUDE_CUDA_CHIP"
_IMITABLE = {"sm_80": 163 << 10, "sm_86": 99 << 10, "sm_89": 99 << 10, "sm_120": 99 << 10}
"""The most shared memory that a block can have on each."""
_SMALL = 99 << 10
_RESERVED = 1 << 10
"""The shared memory that the driver adds to each block's."""
_DRIVERS_CHOICE = -1


@frozen
class Chip:
    capability: int
    """The compute capability, such as 89 for 8.9."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block can have."""
    real: "Chip | None" = None
    """The GPU that imitates this one, if any."""

    @property
    def has_pdl(self) -> bool:
        """Whether it has programmatic dependent launch, and with it bulk copies (TMA)."""
        return self.capability >= 90

    @property
    def streams(self) -> bool:
        """Whether it has the bulk copies and the shared memory for kernels/streaming_gemv.cuh."""
        return self.has_pdl and self.shared_bytes >= 200 << 10

    @property
    def has_wgmma(self) -> bool:
        """Whether it has `wgmma`, which later chips dropped."""
        return self.capability == 90

    @property
    def prefers_int8(self) -> bool:
        """Whether prefill multiplies in int8 unless tuned otherwise. GeForce chips run that four
        times as fast as 16-bit floats with 32-bit sums. The A100 and H100 run it twice as fast, and
        have too few other units to scale the sums at that rate."""
        return self.capability in (86, 89) or self.capability // 10 == 12

    @property
    def target(self) -> str:
        return f"sm_{(self.real or self).capability}{'a' if self.has_wgmma else ''}"

    def carveout(self, shared_bytes: int, pdl: bool) -> int:
        """The percentage of a multiprocessor's shared memory to set aside for a kernel. The driver
        rounds it up to a size that the chip has, and the rest becomes L1 cache.

        Kernels overlap only if they divide that memory alike. A small chip has a size of 64 KiB
        and then the whole, so a kernel that could not fit three blocks in 64 KiB is left out.
        """
        percent = _DRIVERS_CHOICE
        if pdl and self.has_pdl:
            if self.shared_bytes > _SMALL:
                percent = 72
            elif 3 * (shared_bytes + _RESERVED) <= 64 << 10:
                percent = 64
        if not self.real:
            return percent
        # Otherwise more blocks would fit on a multiprocessor than do on the imitated chip.
        own = (self.shared_bytes + _RESERVED) * (100 if percent == _DRIVERS_CHOICE else percent)
        return own // (self.real.shared_bytes + _RESERVED)


def imitated(real: Chip) -> Chip:
    """The lesser chip that the environment asks a GPU to pass for, or else the GPU's own."""
    if not (wanted := os.environ.get(IMITATION, "").strip()):
        return real
    chips = {
        name: evolve(real, capability=int(name[3:]), shared_bytes=shared_bytes, real=real)
        for name, shared_bytes in _IMITABLE.items()
        if shared_bytes <= real.shared_bytes
    }
    possible = [name for name, chip in chips.items() if real.has_pdl or not chip.has_pdl]
    if wanted not in possible:
        raise OptionError(
            f"{IMITATION} must be one of {', '.join(possible)} on this GPU, not {wanted[:80]!r}"
        )
    return chips[wanted]
