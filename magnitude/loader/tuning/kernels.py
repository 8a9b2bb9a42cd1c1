"""Runs the tuner on a model's kernels, and stores what it finds."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from attrs import evolve, frozen

from magnitude.errors import OptionError
from magnitude.interfaces.tuner import MAIN_WORKLOADS, Choice, Tunable, Tuned, Tuner
from magnitude.utils import storage
from magnitude.utils.log import log, progress

RECORD_VERSION = 2
MAX_SECONDS = 60.0
NEGLIGIBLE_SHARE = 0.002
_MEASURING_SHARE = 0.1


@frozen
class Stored:
    choice: Choice
    finished: bool
    """Whether nothing is left to try."""


@frozen
class TuningRun:
    kernels: Sequence[Tuned] = ()
    coverage: Mapping[str, float] = {}
    """For each workload, the share of its tunable kernels' time that tuned ones take."""

    def describe(self) -> str:
        return ", ".join(f"{share:.0%} of {name}" for name, share in self.coverage.items())


def allowed_seconds() -> float:
    """The time for all the measuring on a model's first use."""
    text = os.environ.get("MAGNITUDE_TUNE_SECONDS", "").strip()
    try:
        seconds = float(text or MAX_SECONDS)
    except ValueError:
        seconds = -1
    if not 0 <= seconds <= 86400:
        raise OptionError(f"MAGNITUDE_TUNE_SECONDS must be from 0 to 86400, not {text!r}")
    return seconds


def declared(choice: object, parameters: Mapping[str, Sequence[int]]) -> Choice | None:
    """Choices become kernel source, so take nothing but the values that the kernel declares."""
    if isinstance(choice, dict) and all(
        type(choice.get(name)) is int and choice[name] in values
        for name, values in parameters.items()
    ):
        return {name: choice[name] for name in parameters}
    return None


def read_stored(kernels: Iterable[Tunable]) -> dict[str, Stored]:
    found = {}
    for kernel in kernels:
        record = storage.read_record(_path(kernel.key), RECORD_VERSION) or {}
        if (choice := declared(record.get("choice"), kernel.parameters)) is not None:
            found[kernel.key] = Stored(choice, record.get("finished") is True)
    return found


def stored_choices(kernels: Iterable[Tunable]) -> dict[str, Choice]:
    return {key: stored.choice for key, stored in read_stored(kernels).items()}


def store(key: str, choice: Choice, finished: bool) -> None:
    storage.cache_record(_path(key), RECORD_VERSION, {"choice": dict(choice), "finished": finished})


def forget(keys: Iterable[str]) -> None:
    for key in keys:
        storage.cache_record(_path(key), RECORD_VERSION, {})


def starting_from(kernels: Iterable[Tunable], choices: Mapping[str, Choice]) -> list[Tunable]:
    """The kernels with these choices as their defaults."""
    started = []
    for kernel in kernels:
        first = choices.get(kernel.key, kernel.default)
        space = {n: [*dict.fromkeys([first[n], *v])] for n, v in kernel.parameters.items()}
        started.append(evolve(kernel, parameters=space))
    return started


def measure(kernel: Tunable) -> float:
    """The seconds that a step spends in the kernel's default."""
    with kernel.bench() as compile_trial:
        trial = compile_trial(kernel.default)
        return min(trial.seconds(), trial.seconds())


def with_shares(kernels: Iterable[Tunable], seconds: Mapping[str, float]) -> list[Tunable]:
    """Those of the kernels whose `seconds` are known, each with its share, the largest first."""
    known, totals = [k for k in kernels if k.key in seconds], defaultdict[str, float](float)
    for kernel in known:
        totals[kernel.workload] += seconds[kernel.key]
    shared = (evolve(k, share=seconds[k.key] / totals[k.workload]) for k in known)
    return sorted(shared, key=lambda kernel: -kernel.share)


def tune_kernels(
    kernels: Sequence[Tunable], tuner: Tuner, seconds: float, again: bool = False
) -> TuningRun:
    """Tunes those that are not finished, or all `again`. Each gets a record, even if time does not
    reach it, so that no later start waits for tuning."""
    started = shown = time.monotonic()
    earlier = read_stored(kernels)
    done = set() if again else {key for key, stored in earlier.items() if stored.finished}
    with progress(f"Tuning {len(kernels)} kernels, at most {seconds:.0f} s", seconds) as advance:

        def tick() -> None:
            nonlocal shown
            previous, shown = shown, time.monotonic()
            advance(shown - previous)

        costs = _measure_all(kernels, started, seconds, tick)
        measured = with_shares(kernels, costs)
        done |= {kernel.key for kernel in measured if kernel.share < NEGLIGIBLE_SHARE}
        wanted = [kernel for kernel in measured if kernel.key not in done]
        try:
            results = tuner.search(wanted, max(started + seconds - time.monotonic(), 0), tick)
        finally:
            release(kernels)
    found = {result.key: Stored(result.choice, result.finished) for result in results}
    for kernel in kernels:
        unreached = Stored(kernel.default, kernel.key in done)
        stored = found.get(kernel.key) or earlier.get(kernel.key, unreached)
        store(kernel.key, stored.choice, stored.finished)
    covered = {result.key for result in results if result.swept} | done
    coverage = dict.fromkeys((kernel.workload for kernel in kernels), 0.0)
    for kernel in measured:
        coverage[kernel.workload] += kernel.share * (kernel.key in covered)
    run = TuningRun(results, coverage)
    elapsed = time.monotonic() - started
    log.info("Tuned %d kernels in %.0f s, which take %s.", len(results), elapsed, run.describe())
    return run


def release(kernels: Iterable[Tunable]) -> None:
    for kernel in kernels:
        kernel.release()


def _measure_all(
    kernels: Sequence[Tunable], started: float, seconds: float, tick: Callable[[], None]
) -> dict[str, float]:
    """Only whole workloads, since shares of a part of a step would mislead. On a slow device, the
    less important ones must leave time for tuning."""
    costs: dict[str, float] = {}
    for workload in dict.fromkeys([*MAIN_WORKLOADS, *(kernel.workload for kernel in kernels)]):
        allowed, own = seconds * (1 if workload in MAIN_WORKLOADS else _MEASURING_SHARE), {}
        for kernel in (kernel for kernel in kernels if kernel.workload == workload):
            if time.monotonic() >= started + allowed:
                return costs
            own[kernel.key] = measure(kernel)
            tick()
        costs |= own
    return costs


def _path(key: str) -> Path:
    return storage.cache_path("tuning", f"kernel-{storage.digest(key)}.json")
