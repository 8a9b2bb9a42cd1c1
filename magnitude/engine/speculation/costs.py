"""How long this device takes to verify drafts, learnt from the steps that it runs anyway."""

from collections import defaultdict, deque
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

KEPT_SAMPLES = 5
NEEDED_SAMPLES = 2
"""The first step of a size may also compile or allocate."""
STALE_STEPS = 512
"""A size that once looked slow, perhaps because of another program, gets another chance."""
_FIRST_ROW_SHARE = 0.1
_MOST_ROW_SHARE = 0.9
_OPTIMISM = 0.8
_SHALLOW_BITS = 9

Load = tuple[int, int]
"""Steps with the same load cost about the same."""


def load_of(sequences: int, tokens: int) -> Load:
    return sequences, (tokens >> _SHALLOW_BITS).bit_length()


class _Timing:
    def __init__(self) -> None:
        self.samples: deque[float] = deque(maxlen=KEPT_SAMPLES)
        self.step = 0


class Costs:
    def __init__(self) -> None:
        self._timings: dict[Load, dict[int, _Timing]] = defaultdict(lambda: defaultdict(_Timing))
        self._step = 0
        self._row_shares: deque[float] = deque(maxlen=KEPT_SAMPLES)
        """What a draft token has lately cost, as a share of a plain one, under any load."""

    def record(self, load: Load, drafted: int, seconds: float) -> None:
        timing = self._timings[load][drafted]
        if self._step - timing.step > STALE_STEPS:
            timing.samples.clear()
        self._step += 1
        timing.step = self._step
        timing.samples.append(seconds)
        if drafted and (plain := self._known(self._timings[load][0])):
            self._row_shares.append((seconds / plain - 1) * load[0] / drafted)

    def curve(self, load: Load, most: int) -> NDArray[np.float64] | None:
        """Seconds for a step with 0 to `most` draft tokens; None until a plain one is measured.

        Sizes beyond the largest known are guessed low, so that they get tried.
        """
        timings = self._timings[load]
        if not (plain := self._known(timings[0])):
            return None
        known = sorted((size, s) for size, each in timings.items() if (s := self._known(each)))
        share = min(max(median_low(self._row_shares or [_FIRST_ROW_SHARE]), 0), _MOST_ROW_SHARE)
        largest, slowest = known[-1]
        known.append((largest + most, slowest + most * _OPTIMISM * share * plain / load[0]))
        sizes, seconds = zip(*known, strict=True)
        curve: NDArray[np.float64] = np.interp(np.arange(most + 1), sizes, seconds)
        return np.maximum(curve, plain)

    def _known(self, timing: _Timing) -> float | None:
        fresh = len(timing.samples) >= NEEDED_SAMPLES and self._step - timing.step <= STALE_STEPS
        return median_low(timing.samples) if fresh else None
