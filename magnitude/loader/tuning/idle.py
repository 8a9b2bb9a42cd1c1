"""Finishes tuning while a server is idle, one kernel at a time, the heaviest first."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

from attrs import evolve, frozen

from magnitude.interfaces.executor import Executor
from magnitude.interfaces.tuner import Choice, Trial, Tunable, Tuner
from magnitude.loader.tuning.kernels import (
    NEGLIGIBLE_SHARE,
    measure,
    release,
    starting_from,
    store,
    with_shares,
)
from magnitude.utils.log import log
from magnitude.weights.formats import Floats

KERNEL_SECONDS = 120.0
"""A kernel that needs longer, as under the throttle, is taken up again after the next load."""
TOTAL_SECONDS = 1800.0
"""Work that is interrupted again and again must end too. The next load goes on with it."""
GiveWay = Callable[[], None]


class IdleTuning:
    """An `IdleWork`. Trials have buffers and pages of their own, which are freed on leaving."""

    def __init__(
        self,
        offer: Callable[[int, int], Sequence[Tunable]],
        tuner: Tuner,
        executor: Executor,
        choices: Mapping[str, Choice],
        unfinished: Sequence[str],
    ) -> None:
        """`offer` gives the kernels whose trials fit beside so many bytes of pages, of a limit."""
        self._offer, self._search, self._executor = offer, tuner.search, executor
        self._choices, self._unfinished = dict(choices), set(unfinished)
        self._seconds: dict[str, float] = {}
        self._left = TOTAL_SECONDS

    def __call__(self, used: int, limit: int, give_way: GiveWay) -> bool:
        started = time.monotonic()
        offered = starting_from(self._offer(used, limit), self._choices)
        kernels = [_yielding(kernel, give_way) for kernel in offered]
        try:
            if self._unfinished.intersection(kernel.key for kernel in kernels):
                self._tune(kernels, started + self._left, give_way)
        finally:
            release(offered)
            self._left -= time.monotonic() - started
        if not self._unfinished:
            log.info("Tuning has ended.")
        return not self._unfinished or self._left <= 0

    def _tune(self, kernels: Sequence[Tunable], deadline: float, give_way: GiveWay) -> None:
        for kernel in kernels:
            if kernel.key not in self._seconds and time.monotonic() < deadline:
                self._seconds[kernel.key] = measure(kernel)
        for kernel in with_shares(kernels, self._seconds):
            if kernel.key in self._unfinished and time.monotonic() < deadline:
                choice, finished = kernel.default, kernel.share < NEGLIGIBLE_SHARE
                for result in () if finished else self._search([kernel], KERNEL_SECONDS, give_way):
                    choice, finished = result.choice, result.finished
                give_way()
                store(kernel.key, choice, finished)
                self._unfinished.remove(kernel.key)
                if choice != kernel.default:
                    self._choices[kernel.key] = choice
                    self._executor.retune(self._choices)


def _yielding(kernel: Tunable, give_way: GiveWay) -> Tunable:
    """It compiles on one core, and never during a trial."""
    bench = partial(_bench, kernel, give_way)
    return evolve(kernel, bench=bench, compilers=1, timed_on_cpu=True)


@contextmanager
def _bench(kernel: Tunable, give_way: GiveWay) -> Iterator[Callable[[Choice], Trial]]:
    give_way()
    with kernel.bench() as compile_trial:
        compiler = ThreadPoolExecutor(1)

        def compile_aside(choice: Choice) -> Trial:
            job = compiler.submit(kernel.compile, choice)
            while wait([job], 0.01).not_done:
                give_way()
            job.result()
            give_way()
            return _YieldingTrial(compile_trial(choice), give_way)

        try:
            yield compile_aside
        finally:
            compiler.shutdown(wait=False)


@frozen
class _YieldingTrial:
    trial: Trial
    give_way: GiveWay

    def seconds(self) -> float:
        seconds = self.trial.seconds()
        self.give_way()  # If anything else ran meanwhile, this raises, and the time is lost.
        return seconds

    def result(self) -> Floats:
        return self.trial.result()
