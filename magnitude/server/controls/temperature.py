"""The throttle policy behind `--max-temp`, and the sensors that it reads, in degrees Celsius."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from magnitude.engine.throttle import LEAST_SHARE
from magnitude.errors import OptionError, UnsupportedError
from magnitude.interfaces.backend import Backend
from magnitude.server.controls.throttle_policies import ASK_SECONDS

HWMON = Path("/sys/class/hwmon")
# Not psutil, which reads every chip: asking a disk is slow, and can keep it from sleeping.
_PROCESSORS = ("coretemp", "k10temp", "zenpower", "cpu", "soc_thermal", "bigcore", "littlecore")
_GPUS = ("amdgpu", "radeon", "nouveau", "i915", "xe", "gpu")
_BELIEVABLE = 1, 150
"""A sensor that is off or not wired reports values such as 0, -273 and 511."""
LIMITS = 30, 110
_MARGIN_DEGREES = 2
_SMOOTHING = 0.3
"""A die's temperature follows each run and pause, so single readings say little."""
_SHARE_A_DEGREE = 0.04
_SHARE_A_DEGREE_SECOND = 0.01


class Sensors:
    """The CPU and GPU sensors of Linux, and those that backends know. They are only ever read."""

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


class Thermostat:
    """A proportional-integral controller on the hottest sensor, aimed just under the maximum."""

    def __init__(self, maximum: float, read: Callable[[], Sequence[float]]) -> None:
        low, high = LIMITS
        if not low <= maximum <= high:
            raise OptionError(f"--max-temp must be from {low} to {high} degrees Celsius")
        self._target = maximum - _MARGIN_DEGREES
        self._read = read
        self.degrees = self._hottest()
        self._settled_share = 1.0

    def __call__(self) -> float:
        self.degrees += _SMOOTHING * (self._hottest() - self.degrees)
        room = self._target - self.degrees
        change = _SHARE_A_DEGREE_SECOND * room * ASK_SECONDS
        self._settled_share = _within_range(self._settled_share + change)
        return _within_range(self._settled_share + _SHARE_A_DEGREE * room)

    def _hottest(self) -> float:
        if readings := self._read():
            return max(readings)
        raise UnsupportedError(
            "--max-temp finds no temperature sensor of a CPU or a GPU: use --throttle instead"
        )


def _within_range(share: float) -> float:
    return min(max(share, LEAST_SHARE), 1)
