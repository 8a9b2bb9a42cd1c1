"""Shares the device's time between prompts that are being read and streams that are decoding.

A stream gains only one token from a step, however long a chunk of prompt makes that step. So each
such step is followed by steps that only decode, until the streams have had their share.
"""

from collections.abc import Callable

STREAM_SHARE = 0.3
LONGEST_STEP_SECONDS = 0.8
LEAST_PROMPT_ROWS = 64
"""With fewer rows than this, reading the weights would be much of a step's work."""


def next_chunk(limit: int, rows: int, seconds: float) -> int:
    """The limit on a step's prompt rows, after one with so many `rows` took so long. Others wait
    for a whole step, so it stays near `LONGEST_STEP_SECONDS`."""
    if seconds > LONGEST_STEP_SECONDS:
        return max(limit // 2, LEAST_PROMPT_ROWS)
    return 2 * limit if 2 * seconds < LONGEST_STEP_SECONDS and rows == limit else limit


class TimeShare:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._since = clock()
        self._chunk = LEAST_PROMPT_ROWS
        self._owed = 0.0
        """The seconds that streams are due before prompts get another step."""

    @property
    def prompt_rows(self) -> int:
        """How many rows prompts may have beside streams in the next step."""
        return 0 if self._owed > 0 else self._chunk

    def resume(self) -> None:
        """Notes that an idle device starts a step."""
        self._since = self._clock()

    def step_ended(self, prompt_rows: int | None) -> None:
        """`prompt_rows` is None unless there were both prompts and streams."""
        since, self._since = self._since, self._clock()
        seconds = self._since - since
        if prompt_rows is None:
            self._owed = 0
        elif prompt_rows:
            self._owed += seconds * STREAM_SHARE / (1 - STREAM_SHARE)
            self._chunk = next_chunk(self._chunk, prompt_rows, seconds)
        else:
            self._owed -= seconds
