"""Checks a tuner on pretend kernels, whose times and results are known."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from magnitude.interfaces.tuner import Choice, Trial, Tunable, Tuner
from magnitude.testing.comparison import require
from magnitude.weights.formats import Floats

AMPLE_SECONDS = 10.0
SCARCE_SECONDS = 0.2
SLOW_RUN_SECONDS = 0.01
TOLERANCE = 1e-3
SPACE = {"rows": (1, 2, 4, 8), "ahead": (0, 64, 256)}


def check_tuner(tuner: Tuner) -> None:
    """Raises `ConformanceError` unless the tuner improves what can be improved, never picks a
    wrong or slower candidate, keeps to the declared values, and stops when its time is up."""
    improvable = _Kernel("improvable", lambda c: 1 / c["rows"] + (c["ahead"] == 0))
    rounding = _Kernel("rounding", improvable.cost, error=TOLERANCE / 10)
    kernels = [
        improvable,
        rounding,
        _Kernel("already best", lambda c: c["rows"] + c["ahead"] / 64),
        _Kernel("fast but wrong", improvable.cost, error=TOLERANCE * 10),
        _Kernel("fast but NaN", improvable.cost, error=float("nan")),
        _Kernel("without parameters", lambda c: 1, parameters={}),
    ]
    found = _search(tuner, kernels, AMPLE_SECONDS)
    for kernel in kernels:
        default = kernel.tunable.default
        choice = found.get(kernel.name, default)
        if kernel in (improvable, rounding):
            faster = kernel.cost(choice) < kernel.cost(default)
            require(faster, f"no faster choice was found for the kernel {kernel.name!r}")
        else:
            require(choice == default, f"{dict(choice)} was chosen for the kernel {kernel.name!r}")

    _search(tuner, [], AMPLE_SECONDS)
    for seconds in (0, SCARCE_SECONDS):
        # Runs are counted rather than timed, so a busy machine cannot fail the check.
        runs = round(1.5 * seconds / SLOW_RUN_SECONDS) + 2
        endless = {f"parameter {index}": range(100) for index in range(100)}
        _search(tuner, [_Kernel("endless", lambda c: 1, parameters=endless, runs=runs)], seconds)


def _search(tuner: Tuner, kernels: Sequence["_Kernel"], seconds: float) -> dict[str, Choice]:
    ticks: list[None] = []
    results = tuner.search([k.tunable for k in kernels], seconds, lambda: ticks.append(None))
    by_key = {kernel.tunable.key: kernel for kernel in kernels}
    for kernel in kernels:
        require(not kernel.faults, "".join(kernel.faults[:1]))
        require(not kernel.open_benches, f"the bench of the kernel {kernel.name!r} was left open")
    require(ticks or not results, "progress was never reported")
    found = {}
    for result in results:
        require(result.key in by_key, f"the key {result.key!r} is unknown, or has two results")
        kernel = by_key.pop(result.key)
        kernel.require_declared(result.choice)
        found[kernel.name] = result.choice
    return found


class _Kernel:
    """`error` is in the result of every candidate but the default. With `runs`, each run takes
    real time, and only that many are allowed."""

    def __init__(
        self,
        name: str,
        cost: Callable[[Choice], float],
        *,
        error: float = 0.0,
        parameters: Mapping[str, Sequence[int]] = SPACE,
        runs: int | None = None,
    ) -> None:
        self.name, self.cost, self.error, self.runs_left = name, cost, error, runs
        self.open_benches: set[object] = set()
        self.faults: list[str] = []
        self.tunable = Tunable(
            name=name,
            key=f"key of {name}",
            workload="decode",
            parameters=parameters,
            tolerance=TOLERANCE,
            bench=self._bench,
        )

    def require(self, condition: object, fault: str) -> None:
        """Also records the fault, since a tuner may catch what a candidate raises."""
        if not condition:
            self.faults.append(f"with the kernel {self.name!r}, the tuner {fault}")
            require(False, self.faults[-1])

    def require_declared(self, choice: Choice) -> None:
        known = self.tunable.parameters
        declared = choice.keys() == known.keys() and all(
            type(value) is int and value in known[name] for name, value in choice.items()
        )
        self.require(declared, f"used {dict(choice)}, not one declared int for each parameter")

    @contextmanager
    def _bench(self) -> Iterator[Callable[[Choice], Trial]]:
        self.open_benches.add(bench := object())
        try:
            yield lambda choice: _PretendTrial(self, bench, choice)
        finally:
            self.open_benches.remove(bench)


class _PretendTrial:
    def __init__(self, kernel: _Kernel, bench: object, choice: Choice) -> None:
        kernel.require_declared(choice)
        self._kernel, self._bench, self._choice, self._ran = kernel, bench, dict(choice), False

    def seconds(self) -> float:
        kernel = self._kernel
        kernel.require(self._bench in kernel.open_benches, "ran a trial after closing its bench")
        if kernel.runs_left is not None:
            kernel.require(kernel.runs_left, "kept running trials after its time was up")
            kernel.runs_left -= 1
            time.sleep(SLOW_RUN_SECONDS)
        self._ran = True
        return SLOW_RUN_SECONDS * kernel.cost(self._choice)

    def result(self) -> Floats:
        kernel = self._kernel
        kernel.require(self._ran, "read the result of a trial that had not run")
        error = 0 if self._choice == kernel.tunable.default else kernel.error
        return np.linspace(1, 2, 16, dtype=np.float32) * np.float32(1 + error)
