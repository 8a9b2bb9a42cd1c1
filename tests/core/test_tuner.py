"""The search and its stored results, on pretend kernels and a pretend clock."""

import json
import threading
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from magnitude.api import Tunable, Tuner, UnsupportedError
from magnitude.loader.tuning import kernels as tuning
from magnitude.loader.tuning.kernels import (
    RECORD_VERSION,
    read_stored,
    stored_choices,
    tune_kernels,
)
from magnitude_plugins.tuners import descent

SPACE = {"rows": (1, 2, 4, 8), "ahead": (0, 64, 256)}
DEFAULT, BEST = {"rows": 1, "ahead": 0}, {"rows": 4, "ahead": 256}
TUNER = Tuner(name="descent", search=descent.search)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(descent, "monotonic", lambda: clock.now)
    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def bowl(choice):
    return 0.01 * (1 + abs(choice["rows"] - 4) + (choice["ahead"] != 256))


@pytest.fixture
def kernel(clock):
    def make(name="kernel", cost=bowl, value=lambda choice: 1.0, compiling=0.5, **fields):
        compiled = [DEFAULT]

        def compile_trial(choice):
            def seconds():
                clock.now += (spent := cost(choice))
                return spent

            clock.now += compiling * (choice not in compiled)
            compiled.append(choice)
            return SimpleNamespace(seconds=seconds, result=lambda: np.array([1, value(choice)]))

        usual = {"workload": "decode", "parameters": SPACE, "tolerance": 1e-3}
        bench = lambda: nullcontext(compile_trial)  # noqa: E731
        return Tunable(name=name, key=name, bench=bench, **usual | fields)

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


def test_a_lucky_candidate_does_not_hide_the_true_winner(kernel):
    lucky, runs = {"rows": 8, "ahead": 0}, count()

    def cost(choice):
        if choice == lucky:
            return 0.001 if next(runs) < 4 else 0.02
        return 0.008 if choice == {"rows": 2, "ahead": 0} else 0.01 if choice == DEFAULT else 0.02

    assert search([kernel(cost=cost)])[0].choice == {"rows": 2, "ahead": 0}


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


def test_a_candidate_that_does_not_compile_is_rejected(kernel, notices):
    def compile(choice):
        if choice["rows"] == 4:
            raise UnsupportedError("too many registers")

    (result,) = search([kernel(compile=compile)])
    assert result.choice == {"rows": 2, "ahead": 256} and "too many registers" in notices[0]


def test_parameters_that_pay_only_together_are_found(kernel):
    def cost(choice):
        changed = (choice["rows"] == 8) + (choice["ahead"] == 64)
        return 0.02 if choice["rows"] in (2, 4) else (0.01, 0.0105, 0.005)[changed]

    assert search([kernel(cost=cost)])[0].choice == {"rows": 8, "ahead": 64}


def test_candidates_with_the_same_code_are_timed_once(kernel):
    timed = set()

    def cost(choice):
        timed.add(tuple(choice.values()))
        return bowl(choice | {"ahead": 0})

    (result,) = search([kernel(cost=cost, compile=lambda choice: choice["rows"])])
    assert result.finished and timed == {(rows, 0) for rows in SPACE["rows"]}


@pytest.mark.parametrize("on_cpu", [False, True])
def test_candidates_compile_side_by_side_and_beside_trials_only_of_another_device(kernel, on_cpu):
    together, timed, compiling, overlaps = threading.Barrier(2), threading.Event(), set(), []

    def compile_first(choice):
        if choice in ({"rows": 2, "ahead": 0}, {"rows": 4, "ahead": 0}) and not timed.is_set():
            together.wait(60)

    def compile_second(choice):
        if choice == {"rows": 8, "ahead": 0}:
            compiling.add("second")
            timed.wait(0.2 if on_cpu else 60)
            compiling.clear()
        started.set()

    def cost(choice):
        if not timed.is_set():
            while not on_cpu and not compiling:
                started.wait(0.01)
            overlaps.append(bool(compiling))
            timed.set()
        return 0.01

    started, shared = threading.Event(), {"compilers": 3, "timed_on_cpu": on_cpu}
    first = kernel("first", cost, compile=compile_first, share=0.6, **shared)
    search([first, kernel("second", compile=compile_second, share=0.4, **shared)])
    assert overlaps == [not on_cpu]


def model_of(kernel, workloads=("decode", "batch", "prefill"), each=17):
    """In each workload, a kernel takes 70% of the time of the one before it."""
    return [
        kernel(
            f"{workload} {rank}",
            lambda choice, rank=rank: bowl(choice) * 0.7**rank / 100,
            workload=workload,
        )
        for workload in workloads
        for rank in reversed(range(each))
    ]


def test_scarce_time_goes_to_what_takes_most_of_decoding_and_of_prefill(kernel, records):
    run = tune_kernels(model_of(kernel), TUNER, 48)  # A whole search takes twice as long.
    heaviest = {f"{workload} {rank}" for workload in ("decode", "prefill") for rank in range(7)}
    swept = {result.name for result in run.kernels if result.swept}
    assert heaviest <= swept and not all(result.finished for result in run.kernels)
    for workload, share in run.coverage.items():
        ranks = [rank for rank in range(17) if f"{workload} {rank}" in swept]
        negligible = [15, 16]
        whole = sum(0.7**rank for rank in range(17))
        assert share == pytest.approx(sum(0.7**rank for rank in ranks + negligible) / whole)
    assert min(run.coverage["decode"], run.coverage["prefill"]) >= 0.9


def test_a_slow_device_measures_no_batches_at_the_cost_of_tuning(kernel, records):
    batches = [kernel(f"batch {rank}", lambda choice: 5, workload="batch") for rank in range(9)]
    run = tune_kernels([*batches, kernel()], TUNER, 60)
    assert run.coverage == {"batch": 0, "decode": 1} and run.kernels[0].choice == BEST


def test_a_poor_start_recovers_nearly_all_speed_through_noise(kernel, records):
    random = np.random.default_rng(0)
    space = dict.fromkeys("abcd", (0, 1, 2, 3))

    def cost(rank, choice):
        """Each kernel has a best choice of its own, and each step away from it costs 8%."""
        best = {"a": 3, "b": 2, "c": 1 + rank % 3, "d": 1 + rank % 2}
        return 0.7**rank / 1000 * 1.08 ** sum(abs(choice[n] - best[n]) for n in space)

    def noisy(rank):
        return lambda choice: cost(rank, choice) * random.uniform(1, 1.1)

    kernels = [kernel(str(r), noisy(r), compiling=0.1, parameters=space) for r in range(12)]
    tune_kernels(kernels, TUNER, 60)
    best, found = sum(0.7**rank / 1000 for rank in range(12)), stored_choices(kernels)
    assert best / sum(cost(int(k.key), k.default) for k in kernels) < 0.6
    assert best / sum(cost(int(key), choice) for key, choice in found.items()) > 0.95


def test_no_time_goes_to_what_cannot_matter(kernel, records):
    run = tune_kernels(kernels := model_of(kernel, ["decode"]), TUNER, 600)
    assert {result.name for result in run.kernels} == {f"decode {rank}" for rank in range(15)}
    assert all(stored.finished for stored in read_stored(kernels).values())


def test_a_light_kernel_starts_from_what_won_for_its_like(kernel):
    light = kernel("light", cost=lambda choice: 0.001 if choice == BEST else 0.002, share=0.05)
    found = search([light, kernel("heavy", share=0.95)], 600)
    assert [result.choice for result in found] == [BEST, BEST]


def test_results_are_stored_by_key(kernel, records):
    tune_kernels([kernel("known")], TUNER, 60)
    assert stored_choices([kernel("known"), kernel("new")]) == {"known": BEST}


def test_a_kernel_out_of_time_keeps_what_it_had_and_is_left_unfinished(kernel, records):
    both = [kernel("earlier"), kernel("never")]
    tune_kernels(both[:1], TUNER, 60)
    assert not tune_kernels(both, TUNER, 0, again=True).kernels
    assert [stored.finished for stored in read_stored(both).values()] == [True, False]
    assert stored_choices(both) == {"earlier": BEST, "never": DEFAULT}


def record(version=RECORD_VERSION, **changes):
    return json.dumps({"version": version, "data": {"choice": BEST | changes}}).encode()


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
