"""Tuning while an engine is idle. Events order what happens, and no timing decides a result."""

import threading
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from attrs import evolve

from magnitude.api import MagnitudeError, Tunable, Tuner
from magnitude.engine import idle
from magnitude.engine.core import EngineCore
from magnitude.engine.request import Request, SamplingParams
from magnitude.engine.throttle import Throttle
from magnitude.loader import load
from magnitude.loader.options import EngineOptions
from magnitude.loader.tuning import idle as idle_tuning
from magnitude.loader.tuning.kernels import Stored, read_stored, stored_choices
from magnitude_plugins.backends.cpu.device import CpuWeights
from magnitude_plugins.tuners import descent
from tests.support.fake_model import fake_model

TUNER = Tuner(name="descent", search=descent.search)
PATIENCE = 60
REQUEST = Request(prompt=tuple(range(100)), max_tokens=4, sampling=SamplingParams(temperature=0))


@pytest.fixture(autouse=True)
def impatient(records, monkeypatch):
    monkeypatch.setattr(idle, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(idle, "_NO_ROOM_SECONDS", 0.01)


class Tuning:
    """A fake model with one kernel, which is fastest with two rows."""

    def __init__(self):
        self.model, self.retuned, self.done = fake_model(), [], threading.Event()
        self.holds_memory, self.offers = False, []
        self.cost = lambda choice: abs(choice["rows"] - 2) + 1
        self.compile = lambda choice: None
        self.kernel = Tunable(
            name="kernel",
            key="kernel",
            workload="decode",
            parameters={"rows": (1, 2, 4)},
            tolerance=0,
            bench=self._bench,
            compile=lambda choice: self.compile(choice),
            release=lambda: setattr(self, "holds_memory", False),
        )
        self.model.executor.retune = lambda choices: self.retuned.append(dict(choices))
        self.offer = lambda used, limit: self.offers.append((used, limit)) or [self.kernel]

    def engine(self, tunes_when_idle=True, **options):
        work = idle_tuning.IdleTuning(self.offer, TUNER, self.model.executor, {}, ["kernel"])

        def noting(*arguments):
            if finished := work(*arguments):
                self.done.set()
            return finished

        model = evolve(self.model, idle_tuning=noting)
        return EngineCore(model, tunes_when_idle=tunes_when_idle, **options)

    @contextmanager
    def _bench(self):
        self.holds_memory = True
        yield lambda c: SimpleNamespace(seconds=lambda: self.cost(c), result=lambda: np.ones(1))


@pytest.fixture
def tuning():
    return Tuning()


def test_the_winner_is_used_and_stored_and_then_tuning_ends(tuning):
    with tuning.engine() as core:
        assert tuning.done.wait(PATIENCE)
        core.complete(REQUEST)
        assert core._idler.due is None
    assert tuning.retuned == [{"kernel": {"rows": 2}}] and not tuning.holds_memory
    assert read_stored([tuning.kernel]) == {"kernel": Stored({"rows": 2}, finished=True)}


@pytest.fixture
def stuck(tuning):
    """One candidate compiles until it is told to end."""
    state = SimpleNamespace(began=threading.Event(), end=threading.Event(), ended=False)

    def compile(choice):
        if choice["rows"] == 4:
            state.began.set()
            state.end.wait(PATIENCE)
            state.ended = True

    tuning.compile = compile
    yield state
    state.end.set()


def test_a_request_waits_for_no_compiler_and_finds_the_memory_free(tuning, stuck):
    held = []
    tuning.model.executor.before_step = lambda spans: held.append(tuning.holds_memory)
    with tuning.engine() as core:
        assert stuck.began.wait(PATIENCE) and tuning.holds_memory
        core.complete(REQUEST)
        assert held and not any(held) and not stuck.ended
        stuck.end.set()
        assert tuning.done.wait(PATIENCE)
        pages = core.stats().state_bytes
    assert pages and tuning.offers[0][0] == 0 and tuning.offers[-1][0] >= pages
    assert tuning.retuned == [{"kernel": {"rows": 2}}]


def test_closing_waits_for_no_compiler(tuning, stuck):
    with tuning.engine():
        assert stuck.began.wait(PATIENCE)
    assert not (tuning.holds_memory or stuck.ended or stored_choices([tuning.kernel]))


def test_times_taken_beside_other_work_do_not_count(tuning):
    usual, disturbed = tuning.cost, count()

    def cost(choice):
        if choice["rows"] == 4 and next(disturbed) < 2 * descent.ROUNDS + 1:
            with idle.activity.working():
                return 0.001
        return usual(choice)

    tuning.cost = cost
    with tuning.engine():
        assert tuning.done.wait(PATIENCE)
    assert tuning.retuned == [{"kernel": {"rows": 2}}] and len(tuning.offers) > 2 * descent.ROUNDS


def test_it_ends_however_often_it_is_interrupted(tuning, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(idle_tuning, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def cost(choice):
        now[0] += idle_tuning.TOTAL_SECONDS / 3
        with idle.activity.working():
            return 1

    tuning.cost = cost
    with tuning.engine():
        assert tuning.done.wait(PATIENCE)
    assert now == [idle_tuning.TOTAL_SECONDS] and not stored_choices([tuning.kernel])


def test_a_kernel_that_runs_out_of_time_is_left_for_the_next_load(tuning, monkeypatch):
    monkeypatch.setattr(idle_tuning, "KERNEL_SECONDS", 0)
    with tuning.engine():
        assert tuning.done.wait(PATIENCE)
    assert read_stored([tuning.kernel]) == {"kernel": Stored({"rows": 1}, finished=False)}


def test_it_waits_for_room(tuning):
    offers = count()
    tuning.offer = lambda used, limit: [tuning.kernel] * (next(offers) > 2)
    with tuning.engine():
        assert tuning.done.wait(PATIENCE)
    assert tuning.retuned


def test_it_computes_only_for_the_throttles_share(tuning, monkeypatch):
    spent, usual = {"computing": 0.0, "sleeping": 0.0}, tuning.cost

    def spend(how, seconds):
        spent[how] += seconds

    clock = SimpleNamespace(monotonic=idle.time.monotonic, sleep=lambda s: spend("sleeping", s))
    monkeypatch.setattr(idle, "time", clock)
    tuning.cost = lambda choice: spend("computing", 0.1) or usual(choice)
    with tuning.engine(throttle=Throttle(0.25, lambda: sum(spent.values()))):
        assert tuning.done.wait(PATIENCE)
    assert spent["sleeping"] / spent["computing"] == pytest.approx(3, rel=0.1)


def test_a_failure_stops_only_the_tuning(tuning, notices):
    failed = threading.Event()

    def fail(choice):
        failed.set()
        raise MagnitudeError("no such luck")

    tuning.cost = fail
    with tuning.engine() as core:
        assert failed.wait(PATIENCE)
        assert core.complete(REQUEST) and core._idler.due is None
    assert notices == ["Tuning stopped until the model's next load: no such luck"]


def test_only_a_server_tunes_when_idle_and_only_with_tuning_on(tuning, tiny):
    with tuning.engine(tunes_when_idle=False) as core:
        assert core._idler.due is None
    with EngineCore(load.load_model(tiny, EngineOptions(backend="cpu"))) as core:
        assert core.model.idle_tuning is None


def test_real_trials_keep_to_the_budget_and_leave_pages_and_answers_alone(tiny, monkeypatch):
    def pick_last(kernels, seconds, tick):
        for kernel in kernels:
            if "task_kib" in kernel.parameters or "tasks_a_thread" in kernel.parameters:
                name = "task_kib" if "task_kib" in kernel.parameters else "tasks_a_thread"
                choice = {**kernel.default, name: kernel.parameters[name][-1]}
                with kernel.bench() as compile_trial:
                    compile_trial(choice).seconds()
                return [SimpleNamespace(choice=choice, finished=True)]
        return []

    monkeypatch.setenv("MAGNITUDE_TUNE_SECONDS", "60")
    monkeypatch.setattr(load, "tune_kernels", lambda *_: None)
    model = load.load_model(tiny, EngineOptions(backend="cpu", kv="f16"))
    work, limit, allowed, tunables = model.idle_tuning, model.state_budget, [], CpuWeights.tunables
    work._search = pick_last
    monkeypatch.setattr(CpuWeights, "tunables", lambda *a: allowed.append(a[-1]) or tunables(*a))
    with EngineCore(model) as core:
        before, (pool,) = core.complete(REQUEST), model.executor.pools
        core.limit_state(limit)  # It returns once the engine has nothing left to do.
        pages = {page: pool.read(page) for page in pool.addresses}
        assert not work(limit, limit, lambda: None) and not allowed
        assert work(limit // 2, limit, lambda: None) and 0 < allowed[0] < limit // 2
        assert pages and pages == {page: pool.read(page) for page in pool.addresses}
        assert [d.tokens for d in core.complete(REQUEST)] == [d.tokens for d in before]
