"""Pauses between steps and within long ones, so that engines compute for a share of the time."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from magnitude.engine.stepper import Stepper
from magnitude.engine.time_share import LEAST_PROMPT_ROWS, next_chunk
from magnitude.errors import OptionError

LEAST_SHARE = 0.05
"""A pause is then at most 19 times as long as the step before it."""
CYCLE_SECONDS = 0.4
"""One run of steps and one pause. Pausing after every step would waste much of each pause on
threads that wait for the next step before they sleep, and start every step on cold caches."""
_SLEEP_SECONDS = 0.001, 0.05
"""A pause is slept in pieces, so that a higher level ends it."""
_CREDIT_SECONDS = 0.02
"""Sleeps overrun, on Windows by up to 16 ms. That much idle time counts towards the next pause."""


def checked_level(level: object) -> float:
    if isinstance(level, int | float) and level is not True and LEAST_SHARE <= level <= 1:
        return float(level)
    raise OptionError(f"the throttle's level must be a number from {LEAST_SHARE} to 1")


class Throttle:
    """Limits the share of the time that engines compute, from any thread. Engines that share one
    pause together."""

    def __init__(self, level: float = 1, clock: Callable[[], float] = time.perf_counter) -> None:
        self._level = self._share = checked_level(level)
        self._limits: dict[str, float] = {}
        self._clock = clock
        self._lock = threading.Lock()
        self._computing = 0
        """How many engines are in a step."""
        self._excess = 0.0
        """Seconds computed beyond the share, as of `_counted`."""
        self._counted = clock()
        self._pausing = False
        self._paused = threading.local()
        """`seconds` is how long a thread's present step has paused."""

    def describe(self) -> dict[str, float | str | None]:
        with self._lock:
            lower = [name for name, limit in self._limits.items() if limit < self._level]
            lowest = min(lower, key=self._limits.__getitem__, default=None)
            return {"level": self._level, "share": self._share, "limited_by": lowest}

    def set_level(self, level: object) -> None:
        with self._lock:
            self._level = checked_level(level)
            self._update_share()

    def limit(self, policy: str, share: float) -> None:
        """The lowest of the level and the policies' limits is in force."""
        with self._lock:
            self._limits[policy] = max(LEAST_SHARE, float(share))
            self._update_share()

    def step(self, stepper: Stepper) -> float:
        """Runs one step and returns 0, or else returns how long to sleep before asking again."""
        pause = self._pause()
        with self.computing():
            if pause:
                # A step that ran ahead would use the pause, and be timed as if it had lasted it.
                stepper.collect()
            elif self._share == 1:
                stepper.scheduler.prompt_limit = None
                stepper.step()
            else:
                self._short_step(stepper)
        return pause

    @contextmanager
    def computing(self) -> Iterator[None]:
        self._paused.seconds = 0.0
        self._note_computing(1)
        try:
            yield
        finally:
            self._note_computing(-1)

    def pause_step(self, sleep: Callable[[float], bool]) -> None:
        """Sleeps through a pause that is due within `computing`, unless `sleep` returns False."""
        started = self._clock()
        self._note_computing(-1)
        try:
            while (pause := self._pause()) and sleep(pause):
                pass
        finally:
            self._note_computing(1)
        self._paused.seconds += self._clock() - started

    def _pause(self) -> float:
        if self._share == 1:
            return 0
        with self._lock:
            self._count()
            longest_run = self._share * (1 - self._share) * CYCLE_SECONDS
            self._pausing = self._excess > (0 if self._pausing else longest_run)
            shortest, longest = _SLEEP_SECONDS
            return min(shortest + self._excess / self._share, longest) if self._pausing else 0

    def _note_computing(self, change: int) -> None:
        with self._lock:
            self._count()
            self._computing += change

    def _short_step(self, stepper: Stepper) -> None:
        """A GPU cannot pause within a step, so prompts are read in smaller ones."""
        scheduler, started = stepper.scheduler, self._clock()
        rows = scheduler.prompt_limit = scheduler.prompt_limit or LEAST_PROMPT_ROWS
        stepper.step()
        seconds = self._clock() - started - self._paused.seconds
        scheduler.prompt_limit = next_chunk(rows, scheduler.prompt_rows, seconds)

    def _update_share(self) -> None:
        self._count()
        self._share = min([self._level, *self._limits.values()])
        if self._share == 1:
            self._excess = 0

    def _count(self) -> None:
        elapsed = (now := self._clock()) - self._counted
        change = elapsed * (bool(self._computing) - self._share)
        self._excess = max(self._excess + change, -_CREDIT_SECONDS * self._share)
        self._counted = now
