"""Runs the tuner on kernels that have no stored result, and stores what it finds."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from magnitude.errors import OptionError
from magnitude.interfaces.tuner import Choice, Tunable, Tuned, Tuner
from magnitude.utils import storage
from magnitude.utils.log import log, progress

RECORD_VERSION = 1
MAX_SECONDS = 60.0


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


def stored_choices(kernels: Sequence[Tunable]) -> dict[str, Choice]:
    choices: dict[str, Choice] = {}
    for kernel in kernels:
        record = storage.read_record(_path(kernel), RECORD_VERSION) or {}
        # Choices become kernel source, so take nothing but the values that the kernel declares.
        if all(
            type(record.get(name)) is int and record[name] in values
            for name, values in kernel.parameters.items()
        ):
            choices[kernel.key] = {name: record[name] for name in kernel.parameters}
    return choices


def tune_kernels(kernels: Sequence[Tunable], tuner: Tuner, seconds: float) -> Sequence[Tuned]:
    """Kernels that time does not reach keep their defaults, so that no later start tunes again."""
    started = shown = time.monotonic()
    with progress(f"Tuning {len(kernels)} kernels, at most {seconds:.0f} s", seconds) as advance:

        def tick() -> None:
            nonlocal shown
            previous, shown = shown, time.monotonic()
            advance(shown - previous)

        results = tuner.search(kernels, seconds, tick)
    found = {result.key: result.choice for result in results}
    earlier = stored_choices(kernels)
    for kernel in kernels:
        choice = found.get(kernel.key) or earlier.get(kernel.key) or kernel.default
        storage.cache_record(_path(kernel), RECORD_VERSION, dict(choice))
    elapsed = time.monotonic() - started
    log.info("Tuned %d of %d kernels in %.0f s.", len(results), len(kernels), elapsed)
    return results


def _path(kernel: Tunable) -> Path:
    return storage.cache_path("tuning", f"kernel-{storage.digest(kernel.key)}.json")
