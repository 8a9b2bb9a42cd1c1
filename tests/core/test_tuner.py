"""The search and its stored results, on pretend kernels and a pretend clock."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from attrs import evolve

from magnitude.api import Tunable, Tuner
from magnitude.loader.tuning.kernels import RECORD_VERSION, stored_choices, tune_kernels
from magnitude_plugins.tuners import descent

SPACE = {"rows": (1, 2, 4, 8), "ahead": (0, 64, 256)}
DEFAULT, BEST = {"rows": 1, "ahead": 0}, {"rows": 4, "ahead": 256}
TUNER = Tuner(name="descent", search=descent.search)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(descent, "monotonic", lambda: clock.now)
    return clock


def bowl(choice):
    return 0.01 * (1 + abs(choice["rows"] - 4) + (choice["ahead"] != 256))


@pytest.fixture
def kernel(clock):
    def make(name="kernel", cost=bowl, value=lambda choice: 1.0, compiling=0.5):
        def compile_trial(choice):
            def seconds():
                clock.now += (spent := cost(choice))
                return spent

            clock.now += compiling
            return SimpleNamespace(seconds=seconds, result=lambda: np.array([1, value(choice)]))

        return Tunable(
            name=name,
            key=name,
            workload="decode",
            parameters=SPACE,
            tolerance=1e-3,
            bench=lambda: nullcontext(compile_trial),
        )

    return make


def search(kernels, seconds=60):
    return descent.search(kernels, seconds, lambda: None)


def test_it_finds_the_best_choice_and_reports_the_gain(kernel):
    (result,) = search([kernel(value=lambda choice: 1 + 1e-5 * choice["rows"])])
    assert (result.choice, result.rejected) == (BEST, 0)
    assert (result.default_seconds, result.tuned_seconds) == pytest.approx((0.05, 0.01))


def test_it_finds_the_best_choice_on_a_busy_machine(kernel):
    random = np.random.default_rng(0)
    noisy = kernel(cost=lambda choice: bowl(choice) * random.uniform(1, 1.2))
    assert [search([noisy])[0].choice for _ in range(20)] == [BEST] * 20


def test_a_negligible_gain_keeps_the_default(kernel):
    (result,) = search([kernel(cost=lambda choice: 0.01 if choice == DEFAULT else 0.0099)])
    assert result.choice == DEFAULT and result.tried > 1


@pytest.mark.parametrize("wrong", [1.01, 0.0, np.nan, np.inf])
def test_a_fast_but_wrong_candidate_is_rejected(kernel, wrong, notices):
    (result,) = search([kernel(value=lambda choice: wrong if choice["rows"] == 4 else 1.0)])
    assert result.choice == {"rows": 2, "ahead": 256}
    assert result.rejected == len(notices) > 0 and "results are wrong" in notices[0]


@pytest.mark.parametrize("seconds", [0, 2, 5, 20, 60])
@pytest.mark.parametrize("compiling", [0.01, 0.5, 1.5])
def test_it_keeps_to_its_time(kernel, clock, seconds, compiling):
    search([kernel(str(index), compiling=compiling) for index in range(12)], seconds)
    assert clock.now <= seconds


def test_a_slow_first_bench_costs_only_its_own_time(kernel, clock):
    quick = kernel()

    def bench():
        clock.now = max(clock.now, 21)
        return quick.bench()

    (result,) = search([evolve(quick, bench=bench)], 60)
    assert result.choice == BEST and clock.now <= 60


def test_the_heaviest_kernel_comes_first(kernel):
    light = kernel("light", cost=lambda choice: bowl(choice) / 100)
    first, *_ = search([light, kernel("heavy")], seconds=10)
    assert (first.name, first.choice) == ("heavy", BEST)


def test_a_light_kernel_starts_from_what_won_for_its_like(kernel):
    light = kernel("light", cost=lambda choice: 0.001 if choice == BEST else 0.002)
    assert [result.choice for result in search([light, kernel("heavy")], 600)] == [BEST, BEST]


def test_results_are_stored_by_key(kernel, records):
    tune_kernels([kernel("known")], TUNER, 60)
    assert stored_choices([kernel("known"), kernel("new")]) == {"known": BEST}


def test_a_kernel_out_of_time_keeps_what_it_had_and_counts_as_done(kernel, records):
    both = [kernel("earlier"), kernel("never")]
    tune_kernels(both[:1], TUNER, 60)
    assert not tune_kernels(both, TUNER, 0)
    assert stored_choices(both) == {"earlier": BEST, "never": DEFAULT}


def record(version=RECORD_VERSION, **changes):
    return json.dumps({"version": version, "data": BEST | changes}).encode()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\xfe",
        b"[]",
        pytest.param(b"[" * 100_000, id="nested"),
        record()[:-5],
        record(version=0),
        *(record(rows=rows) for rows in ("4", "4) -include x", 3, 4.0, True, None, [4])),
    ],
)
def test_a_damaged_record_is_ignored_and_replaced(kernel, records, content):
    kernels = [kernel()]
    tune_kernels(kernels, TUNER, 0)
    (path,) = records.iterdir()
    path.write_bytes(content)
    assert stored_choices(kernels) == {}
    tune_kernels(kernels, TUNER, 60)
    assert stored_choices(kernels) == {"kernel": BEST}


def test_undeclared_parameters_are_dropped(kernel, records):
    tune_kernels([kernel()], TUNER, 0)
    next(records.iterdir()).write_bytes(record(extra=1))
    assert stored_choices([kernel()]) == {"kernel": BEST}
