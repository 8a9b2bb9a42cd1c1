"""Work that an engine does only while nothing else in the process does any."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from magnitude.engine.model import IdleWork
from magnitude.engine.throttle import Throttle
from magnitude.kvcache.state import PageStore
from magnitude.utils.log import log, notice

QUIET_SECONDS = 5.0
"""An agent's next request mostly comes sooner, and would only make the work start over."""
_NO_ROOM_SECONDS = 60.0
_PIECE_SECONDS = 0.01


class _Activity:
    """Requests, steps, loads and saves of every model, since they share processors and memory."""

    def __init__(self) -> None:
        self._busy: set[object] = set()
        self._ended = time.monotonic()

    def note(self, who: object, busy: bool) -> None:
        if busy:
            self._busy.add(who)
        elif who in self._busy:
            self._ended = time.monotonic()
            self._busy.discard(who)

    @contextmanager
    def working(self) -> Iterator[None]:
        self.note(own := object(), True)
        try:
            yield
        finally:
            self.note(own, False)

    def last(self) -> float:
        return time.monotonic() if self._busy else self._ended


activity = _Activity()
_one_at_a_time = threading.Lock()


class _Interrupted(BaseException):
    """It passes through a tuner, which may catch a candidate's errors."""


class Idler:
    """Runs a model's idle work on the engine thread, which leaves it as soon as it is `wanted`."""

    def __init__(
        self,
        work: IdleWork | None,
        store: PageStore,
        throttle: Throttle,
        wanted: Callable[[], bool],
    ) -> None:
        self._work = work
        self._store, self._throttle, self._wanted = store, throttle, wanted
        self._not_before = 0.0

    @property
    def due(self) -> float | None:
        """When to call `run`, by the clock. None means never again."""
        return max(activity.last() + QUIET_SECONDS, self._not_before) if self._work else None

    def run(self) -> None:
        began = activity.last()
        if not self._work or time.monotonic() < (self.due or 0):
            return
        if not _one_at_a_time.acquire(blocking=False):
            self._not_before = time.monotonic() + QUIET_SECONDS
            return

        def check() -> None:
            if self._wanted() or activity.last() != began:
                raise _Interrupted

        def sleep(seconds: float) -> bool:
            time.sleep(min(seconds, _PIECE_SECONDS))
            check()
            return True

        def give_way() -> None:
            check()
            self._throttle.pause_step(sleep)

        budget = self._store.budget
        try:
            with self._throttle.computing():
                if self._work(budget.used + budget.spare_bytes, budget.limit, give_way):
                    self._work = None
            self._not_before = time.monotonic() + _NO_ROOM_SECONDS
        except _Interrupted:
            self._not_before = time.monotonic() + QUIET_SECONDS
        except Exception as error:
            self._work = None
            notice(f"Tuning stopped until the model's next load: {error}")
            log.debug("the failure of idle work", exc_info=True)
        finally:
            _one_at_a_time.release()
