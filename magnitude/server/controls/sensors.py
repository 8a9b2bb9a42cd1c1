"""Temperatures of processors and GPUs, in degrees Celsius. They are only ever read."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from magnitude.interfaces.backend import Backend

HWMON = Path("/sys/class/hwmon")
# Not psutil, which reads every chip: asking a disk is slow, and can keep it from sleeping.
_PROCESSORS = ("coretemp", "k10temp", "zenpower", "cpu", "soc_thermal", "bigcore", "littlecore")
_GPUS = ("amdgpu", "radeon", "nouveau", "i915", "xe", "gpu")
_BELIEVABLE = 1, 150
"""A sensor that is off or not wired reports values such as 0, -273 and 511."""


class Sensors:
    """Linux's, and those that backends know how to read."""

    def __init__(self, backends: Iterable[Backend]) -> None:
        self._files = [file for chip in _chips() for file in sorted(chip.glob("temp*_input"))]
        self._drivers = [backend.temperatures for backend in backends if backend.present()]

    def read(self) -> list[float]:
        readings = [degrees for read in self._drivers for degrees in read()]
        for file in self._files:
            with suppress(OSError, ValueError):  # A sleeping GPU refuses.
                readings.append(int(file.read_text()) / 1000)
        low, high = _BELIEVABLE
        return [degrees for degrees in readings if low <= degrees <= high]


def _chips() -> Iterator[Path]:
    for name in sorted(HWMON.glob("*/name")):
        with suppress(OSError, ValueError):
            if name.read_text().startswith(_PROCESSORS + _GPUS):
                yield name.parent
