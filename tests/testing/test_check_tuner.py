"""`check_tuner` passes two different searches, and names each fault of a broken one."""

from contextlib import ExitStack, suppress
from functools import partial
from itertools import product
from time import monotonic

import numpy as np
import pytest

from magnitude.api import Tuned, Tuner
from magnitude.interfaces.registry import installed
from magnitude.testing import ConformanceError, check_tuner


def exhaustive(kernels, seconds, tick, fault=None):
    deadline = monotonic() + {"no deadline": 1e9, "late": 1e3 * seconds}.get(fault, seconds)
    results = []
    for kernel in kernels:
        with kernel.bench() as compile_trial:
            choice = best_choice(kernel, compile_trial, deadline, fault)
        if fault == "closed bench":
            compile_trial(choice).seconds()
        if fault == "open bench":
            exhaustive.leaked.enter_context(kernel.bench())
        if fault != "silent":
            tick()
        if fault == "numpy":
            choice = {name: np.int64(value) for name, value in choice.items()}
        key = kernel.name if fault == "name as key" else kernel.key
        times = {"default_seconds": 1, "tuned_seconds": 1, "tried": 1, "rejected": 0}
        results.append(Tuned(name=kernel.name, key=key, choice=choice, **times))
    return results


exhaustive.leaked = ExitStack()


def best_choice(kernel, compile_trial, deadline, fault):
    times, expected = [], None
    for values in product(*kernel.parameters.values()):
        if monotonic() >= deadline or fault == "lazy":
            break
        choice = dict(zip(kernel.parameters, values, strict=True))
        trial = compile_trial(choice)
        if fault == "undeclared":
            with suppress(Exception):
                compile_trial({name: value + 1000 for name, value in choice.items()})
        if fault == "early result":
            trial.result()
        seconds, result = trial.seconds(), trial.result()
        expected = result if expected is None else expected
        error = np.abs(result / expected - 1).max()
        accepts = {"trusting": True, "NaN": not error > kernel.tolerance, "exact": error == 0}
        if accepts.get(fault, error <= kernel.tolerance):
            times.append((seconds, choice))
    if fault == "never default":
        times = times[1:]
    return min(times, key=lambda pair: pair[0], default=(0, kernel.default))[1]


@pytest.mark.parametrize("tuner", [installed().tuner, Tuner(name="all", search=exhaustive)])
def test_sound_tuners_pass(tuner):
    check_tuner(tuner)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("lazy", "no faster choice .* 'improvable'"),
        ("exact", "no faster choice .* 'rounding'"),
        ("trusting", "chosen for the kernel 'fast but wrong'"),
        ("NaN", "chosen for the kernel 'fast but NaN'"),
        ("never default", "chosen for the kernel 'already best'"),
        ("undeclared", "not one declared int"),
        ("numpy", "not one declared int"),
        ("name as key", "key 'improvable' is unknown"),
        ("silent", "progress"),
        ("early result", "had not run"),
        ("closed bench", "after closing its bench"),
        ("open bench", "left open"),
        ("no deadline", "after its time was up"),
        ("late", "after its time was up"),
    ],
)
def test_broken_tuners_fail(fault, cause):
    with exhaustive.leaked, pytest.raises(ConformanceError, match=cause):
        check_tuner(Tuner(name="broken", search=partial(exhaustive, fault=fault)))
