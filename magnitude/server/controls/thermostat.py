"""The throttle policy behind `--max-temp`."""

from collections.abc import Callable, Sequence

from magnitude.engine.throttle import LEAST_SHARE
from magnitude.errors import OptionError, UnsupportedError
from magnitude.server.controls.throttle_policies import ASK_SECONDS

LIMITS = 30, 110
_MARGIN_DEGREES = 2
_SMOOTHING = 0.3
"""A die's temperature follows each run and pause, so single readings say little."""
_SHARE_A_DEGREE = 0.04
_SHARE_A_DEGREE_SECOND = 0.01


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
