"""How long this device takes to verify drafts, learnt from the steps that it runs anyway.

Other programs and heat change a computer's pace by more than a draft gains, so times from different
moments cannot be compared. A Kalman filter therefore splits the logarithm of each time in two: the
pace, which may change quickly, and the surcharge for that many draft tokens, which hardly does.
The next run starts from the surcharges.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from magnitude.utils import storage

RECORD_VERSION = 1

_JITTER, _PACE_CHANGE = 0.15, 0.05
"""Standard deviations: of one step's time, and of the pace from one step to the next."""
_OUTLIER_DEVIATIONS = 3
"""A time this many deviations off is ignored, unless that keeps happening."""
_JUMP_STEPS, _STAIR_STEPS = 3, 5
"""Outliers in a row that show a new pace, or a size's own price. Fewer are often mere stalls, and
a size that is wrongly taken for slow is not tried again for long."""
_OPTIMISM_DEVIATIONS = 0.25
"""Surcharges are taken this many deviations low, so that sizes get tried. More would find the best
size sooner, but lose over 3% where no size pays."""
_SIGNIFICANT_DEVIATIONS = 1.5
"""A gain of fewer deviations may be none."""

_MEMORY_STEPS = 8192
"""Surcharges fade to a low guess, so that a size that once looked slow gets another chance."""
_FADING_STEPS = 32
"""That is too slow to be worth its time at every step."""
_BORROWED_STEPS = 256
"""Surcharges from another run or depth count as this much older, and yield to new times."""
_BUSY_SLOWDOWN = 1.5
"""Another run's are dropped if its plain steps took this much longer, as on a busy computer."""
_LOW_ROW_SHARE, _USUAL_ROW_SHARE, _MOST_ROW_SHARE = 0.1, 0.3, 0.7
"""What a draft token costs, as a share of a plain one."""
_LEAST_SECONDS = 1e-6
_SHALLOW_BITS = 9

Load = tuple[int, int]
"""Steps with the same load cost about the same."""
Curve = NDArray[np.float64]


def load_of(sequences: int, tokens: int) -> Load:
    return sequences, (tokens >> _SHALLOW_BITS).bit_length()


def _continued(run: int, sign: int) -> int:
    return run + sign if run * sign > 0 else sign


class _KalmanFilter:
    """Tracks the step times of one load. `_mean[0]` is the pace, and the others are the surcharges
    at `_sizes`."""

    def __init__(self, sequences: int, longest: int, row_share: float, step: int) -> None:
        larger = np.geomspace(8, max(longest * sequences, 15), 8)
        self._sizes: Curve = np.append(np.arange(8), larger).astype(np.float64)
        self._plain = self._weights(0)
        self.wants_plain = True
        self._step = self._faded_at = step
        self._outliers = 0
        """How many of the latest times were outliers; negative if they were short."""
        self._outliers_at: dict[int, int] = {}
        """The outliers in a row at each size that has been measured."""
        self._first_errors: dict[int, float] = {}
        self._drafting_pace: float | None = None
        """The pace when a surcharge was last measured."""
        self.from_another_run = False
        """Whether no surcharge has been measured since it was read."""
        rows = self._sizes / sequences
        self._mean, self._low = np.log1p(row_share * rows), np.log1p(_LOW_ROW_SHARE * rows)
        # Unknown are the slope, a price for drafting at all, and the stairs of kernels' tiles.
        slope, any_draft = np.log1p(_USUAL_ROW_SHARE * rows), np.sign(rows)
        self._unknown = (
            0.4 * np.outer(slope, slope)
            + 0.02 * np.outer(any_draft, any_draft)
            + 0.1 * np.minimum.outer(slope, slope)
        )
        self._covariance = self._unknown.copy()
        self._covariance[0, 0] = 1

    def surcharges(self, step: int) -> dict[str, Any]:
        """What has been learnt that outlasts the present pace."""
        self._age(step)
        return {
            "mean": self._mean[1:].tolist(),
            "covariance": self._covariance[1:, 1:].tolist(),
            "pace": self._drafting_pace,
        }

    def start_from(self, surcharges: dict[str, Any], another_run: bool) -> None:
        self._mean[1:], self._covariance[1:, 1:] = surcharges["mean"], surcharges["covariance"]
        self._drafting_pace, self.from_another_run = surcharges["pace"], another_run
        self._fade(_BORROWED_STEPS)

    def observe(self, drafted: int, seconds: float, step: int) -> None:
        self._age(step)
        weights = self._weights(drafted) if drafted else self._plain
        place, weights[0] = int(weights.argmax()) if drafted else 0, 1
        error = math.log(seconds) - float(weights @ self._mean)
        # A size starts with the better of two times, as its first step may compile or allocate.
        if place not in self._outliers_at:
            if place not in self._first_errors:
                self._first_errors[place] = error
                return
            error = min(error, self._first_errors.pop(place))
        if self._believes(error, place, float(weights @ self._covariance @ weights)):
            self.wants_plain &= drafted > 0
            shared = self._covariance @ weights
            gain = shared / (weights @ shared + _JITTER**2)
            self._mean += gain * error
            self._covariance -= gain[:, None] * shared
            if drafted:
                self._drafting_pace, self.from_another_run = float(self._mean[0]), False
            elif self.from_another_run:
                self._distrust_slower_times()

    def surcharge(self, drafted: int) -> tuple[float, float]:
        """The surcharge for that many draft tokens, and its standard deviation."""
        weights = self._weights(drafted)
        weights[0] = 0
        return float(weights @ self._mean), math.sqrt(weights @ self._covariance @ weights)

    def curve(self, most: int) -> Curve:
        optimistic = np.maximum(
            self._mean - _OPTIMISM_DEVIATIONS * np.sqrt(self._covariance.diagonal()), 0
        )
        optimistic[0] = 0
        curve: Curve = np.exp(
            self._mean[0] + np.interp(np.arange(most + 1), self._sizes, optimistic)
        )
        return curve

    def _believes(self, error: float, place: int, variance: float) -> bool:
        """An outlier that persists is believed, and loosens what would explain it."""
        is_outlier = error**2 > _OUTLIER_DEVIATIONS**2 * (variance + _JITTER**2)
        sign = int(math.copysign(is_outlier, error))
        self._outliers = _continued(self._outliers, sign)
        self._outliers_at[place] = _continued(self._outliers_at.get(place, 0), sign)
        if abs(self._outliers) >= _JUMP_STEPS and not self.wants_plain:
            self.wants_plain = True  # Only a plain step can tell the pace from a surcharge.
        elif abs(self._outliers) >= _JUMP_STEPS and not place:
            self._covariance[0, 0] += error**2
            self._outliers, self._outliers_at = 0, dict.fromkeys(self._outliers_at, 0)
            return True
        if place and abs(self._outliers_at[place]) >= _STAIR_STEPS:
            self._covariance[place:, place:] += error**2
            return True
        return not is_outlier

    def _distrust_slower_times(self) -> None:
        pace = self._drafting_pace
        if pace is not None and pace - self._mean[0] > math.log(_BUSY_SLOWDOWN):
            self._mean[1:], self._covariance[1:, 1:] = self._low[1:], self._unknown[1:, 1:]
            self._drafting_pace = None

    def _weights(self, drafted: int) -> Curve:
        places = np.arange(len(self._sizes))
        weights: Curve = np.maximum(1 - abs(places - np.interp(drafted, self._sizes, places)), 0)
        return weights

    def _age(self, step: int) -> None:
        steps, self._step = step - self._step, step
        if (unfaded := step - self._faded_at) >= _FADING_STEPS:
            self._fade(unfaded)
            self._faded_at = step
        self._covariance[0, 0] += steps * _PACE_CHANGE**2

    def _fade(self, steps: int) -> None:
        kept = math.exp(-steps / _MEMORY_STEPS)
        self._mean[1:] += (1 - kept) * (self._low - self._mean)[1:]
        self._covariance += (1 - kept**2) * (self._unknown - self._covariance)


class StepCosts:
    def __init__(self, longest: int, path: Path | None = None) -> None:
        """`longest` is the most draft tokens of one sequence. `path` keeps costs between runs."""
        self._filters: dict[Load, _KalmanFilter] = {}
        self._longest, self._step = longest, 0
        self._row_share = _LOW_ROW_SHARE
        """The latest cost of a draft token under any load. A new load starts from it, unless as
        many sequences have run at another depth."""
        self._path = path
        stored = path and storage.read_record(path, RECORD_VERSION)
        # A damaged number could leave a variance below zero, so a checksum covers them all.
        if stored and stored.pop("checksum", None) == storage.digest(longest, stored):
            self._row_share = stored["row_share"]
            for each in stored["loads"]:
                load = each["sequences"], each["depth"]
                self._add(load).start_from(each, another_run=True)

    def save(self) -> None:
        if self._path and self._step:
            loads = [
                {"sequences": sequences, "depth": depth, **known.surcharges(self._step)}
                for (sequences, depth), known in self._filters.items()
            ]
            record = {"row_share": self._row_share, "loads": loads}
            checksum = storage.digest(self._longest, record)
            storage.cache_record(self._path, RECORD_VERSION, record | {"checksum": checksum})

    def record(self, load: Load, drafted: int, seconds: float) -> None:
        self._step += 1
        if load not in self._filters:
            alike = (other for other in self._filters if other[0] == load[0])
            nearest = min(alike, key=lambda other: abs(other[1] - load[1]), default=None)
            new = self._add(load)
            if source := nearest and self._filters[nearest]:
                new.start_from(source.surcharges(self._step), source.from_another_run)
        known = self._filters[load]
        known.observe(drafted, max(seconds, _LEAST_SECONDS), self._step)
        if drafted:
            share = math.expm1(known.surcharge(drafted)[0]) * load[0] / drafted
            self._row_share = min(max(share, 0), _MOST_ROW_SHARE)

    def expect(self, load: Load, drafted: int, gain: float) -> None:
        """Notes a step that promises `gain` times the rate of a plain one. If that is in doubt,
        a plain step follows it, since only neighbours show a surcharge."""
        known = self._filters[load]
        known.wants_plain = gain < math.exp(_SIGNIFICANT_DEVIATIONS * known.surcharge(drafted)[1])

    def curve(self, load: Load, most: int) -> Curve | None:
        """Seconds for a step with 0 to `most` draft tokens; None while a plain one is wanted."""
        known = self._filters.get(load)
        return known.curve(most) if known and not known.wants_plain else None

    def _add(self, load: Load) -> _KalmanFilter:
        self._filters[load] = _KalmanFilter(load[0], self._longest, self._row_share, self._step)
        return self._filters[load]
