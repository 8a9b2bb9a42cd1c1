"""The `cpu` backend's threads and memory, as the operating system sees them."""

import gc
import mmap
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

import magnitude
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from tests.support.graphs import new_store, run_chunks

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MEGABYTE = 1 << 20


@contextmanager
def plan_of(model, threads):
    loaded = load_model(model, EngineOptions(backend="cpu", kv="f16", threads=threads))
    yield loaded.executor
    loaded.close()


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def eventually(condition):
    """The limit only turns a hang into a failure."""
    for _ in range(6000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def asleep(threads):
    """A thread that spins or yields is never `S`; one that polls keeps switching."""

    def states():
        statuses = (Path(f"/proc/self/task/{thread}/status").read_text() for thread in threads)
        lines = "".join(statuses).splitlines()
        return [line for line in lines if line.startswith("State:") or "ctxt_switches" in line]

    before = states()
    time.sleep(0.2)
    return states() == before and sum("sleeping" in line for line in before) == len(threads)


@pytest.fixture
def model(tiny):
    """Loaded once already, so that libraries have started their own threads."""
    with magnitude.load(tiny, backend="cpu", kv="f16") as engine:
        engine.generate("Hi", max_tokens=2)
    return tiny


def test_many_short_steps_on_more_threads_than_cores(tiny):
    tokens = np.random.default_rng(0).integers(0, 256, 60).tolist()
    sizes = (1, 1, 1, 2, 1, 5, 1, 17)
    with plan_of(tiny, threads=1) as executor:
        want = run_chunks(executor, tokens, sizes)["logits"]
    with plan_of(tiny, threads=min(4 * os.cpu_count(), 64)) as executor:
        for round in range(60):
            if round % 3 == 0:
                time.sleep(0.0001 * round)  # so that steps arrive as workers are falling asleep
            np.testing.assert_array_equal(run_chunks(executor, tokens, sizes)["logits"], want)


@linux_only
def test_threads_sleep_when_idle_and_end_on_close(model):
    before = thread_ids()
    with magnitude.load(model, backend="cpu", kv="f16", threads=5) as engine:
        for _ in range(2):
            engine.generate("Hi", max_tokens=8)
            assert eventually(lambda: len(thread_ids() - before) == 5)
            assert eventually(lambda: asleep(thread_ids() - before))
    assert eventually(lambda: thread_ids() <= before)


def test_threads_end_when_an_engine_is_dropped(model):
    before = thread_ids()
    engine = magnitude.load(model, backend="cpu", kv="f16", threads=3)
    assert thread_ids() - before
    del engine
    gc.collect()
    assert eventually(lambda: thread_ids() <= before)


def test_closing_unmaps_all_memory_without_waiting_for_the_collector(model, monkeypatch):
    live = set()

    class Counted(mmap.mmap):
        def __init__(self, *arguments, **options):
            live.add(id(self))

        def __del__(self):
            live.discard(id(self))

    monkeypatch.setattr(mmap, "mmap", Counted)
    gc.disable()
    try:
        with magnitude.load(model, backend="cpu", kv="f16") as engine:
            engine.generate("Hi", max_tokens=8)
            assert live
        assert not live
    finally:
        gc.enable()


def test_the_cache_takes_memory_as_it_grows_and_gives_it_back(tiny):
    def grown():
        return (psutil.Process().memory_info().rss - start) / MEGABYTE

    with plan_of(tiny, threads=2) as executor:
        store = new_store(executor)
        run_chunks(executor, [1] * 64)
        gc.collect()
        start, states = psutil.Process().memory_info().rss, []
        while store.used_bytes < 96 * MEGABYTE:
            states.append(store.sequence())
            executor.run([states[-1].extend([1] * 64)])
        assert 90 < grown() < 120
        half = len(states) // 2
        for state in states[half:]:
            state.release()
        assert 42 < grown() < 72
        for state in states[:half]:
            state.release()
        assert grown() < 8
