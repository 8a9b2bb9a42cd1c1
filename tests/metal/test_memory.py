"""MLX's own counters show what is copied and what is given back."""

import sys
from contextlib import closing
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import psutil
import pytest
from attrs import evolve

from magnitude import api
from magnitude.interfaces.registry import installed
from magnitude.testing.cases.case import Data
from magnitude.utils import system
from magnitude_plugins.backends.metal import memory, pages, sampling
from magnitude_plugins.backends.metal.device import MetalDevice
from magnitude_plugins.backends.metal.runtime import Runtime
from tests.support.graphs import new_store, random_constant

K8V4 = api.KVFormat("k8v4", 8, 4)
LAYERS = 4


def start_greedily(executor, span):
    step = executor.start([evolve(span, samples=True)])
    step.sample([api.RowSampling()])
    return lambda: step.wait()[0].tokens


def layered(heads=2):
    x = api.embed(random_constant(50, heads * 64))
    for _ in range(LAYERS):
        written = api.cache_write(x, x, api.KVCache(heads, 64, 64))
        x = x + api.scan("linear", 0.5, api.attention(x, written).reshape(-1))
    return api.Graph({"logits": api.linear(x, random_constant(50, heads * 64))}, 4096)


@pytest.fixture
def executor(request):
    compiles, kv = getattr(request, "param", (False, K8V4))
    with closing(MetalDevice(Runtime(None, compiles), 1).load(layered())) as weights:
        yield (executor := weights.compile(kv, {}))
        executor.close()


@pytest.fixture
def crowded(executor):
    """A short sequence in a pool that others have made large, and the size of a layer's array."""
    store = new_store(executor)
    for _ in range(1000):
        store.allocators[0].take()
    state = store.sequence()
    executor.run([state.extend([1, 2, 3])])
    return state, 1000 * executor.pools[0].page_bytes // LAYERS


def peak_of(action):
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    action()
    return mx.get_peak_memory() - before


def plain_and_compiled(kv):
    executors = [(False, kv), pytest.param((True, kv), marks=pytest.mark.full)]
    return pytest.mark.parametrize("executor", executors, indirect=True, ids=["plain", "compiled"])


@plain_and_compiled(K8V4)
def test_no_step_copies_a_cache(executor, crowded):
    state, layer = crowded

    def steps():
        for count in (1, 1, 1, 5, 40, 1):
            executor.run([state.extend([7] * count)])
        waiting = start_greedily(executor, state.extend([7]))
        for _ in range(8):
            waiting, last = start_greedily(executor, state.extend([-1])), waiting
            last()
        waiting()

    assert peak_of(steps) < layer / 4


@plain_and_compiled(api.KVFormat("f16", 16, 16))
def test_nor_does_one_that_is_launched_while_the_last_still_runs(executor, crowded, monkeypatch):
    """A tiny model's step ends before the next is built, so this draws out its end. MLX's CPU build
    queues few ops ahead, and only a 16-bit cache is written within those."""
    state, layer = crowded
    mx.eval(wide := mx.ones((32, 2**15)))
    monkeypatch.setattr(
        "magnitude_plugins.backends.metal.executor.sample",
        lambda logits, draws: mx.depends(sampling.sample(logits, draws), wide @ wide.T),
    )

    def steps():
        waiting = start_greedily(executor, state.extend([7]))
        for _ in range(4):
            waiting, last = start_greedily(executor, state.extend([7])), waiting
            last()
        waiting()

    assert peak_of(steps) < layer / 4


def test_the_counter_does_see_a_copy(executor, crowded):
    state, layer = crowded
    held = next(iter(executor.pools[0].arrays.values()))[:]
    assert peak_of(lambda: executor.run([state.extend([7])])) >= layer
    del held


def test_nor_do_forks_and_pages_from_disk_even_during_a_step(executor, crowded):
    state, layer = crowded
    pool = executor.pools[0]

    def actions():
        waiting = start_greedily(executor, state.extend([7]))
        pool.write(5, pool.read(state.tables[0].pages[0]))
        fork = state.fork()
        forked = start_greedily(executor, fork.extend([-1]))
        waiting(), forked()

    assert peak_of(actions) < layer / 4


def test_a_recurrent_state_does_not_keep_its_steps_values(executor):
    state = new_store(executor).sequence()
    executor.run([state.extend([1])])
    before = mx.get_active_memory()
    executor.run([state.extend([7] * 190)])
    assert mx.get_active_memory() - before < 4 * 190 * 128


def test_released_pages_go_back_and_the_others_keep_their_contents(executor, monkeypatch):
    pool, random = executor.pools[0], np.random.default_rng(0)
    monkeypatch.setattr(pages, "SPARE_BYTES", 8 * pool.page_bytes)
    state = new_store(executor).sequence()
    empty = mx.get_active_memory()
    for page in range(100, 200):
        pool.commit(page)
    assert 100 <= (mx.get_active_memory() - empty) / pool.page_bytes <= 110
    kept = {page: random.bytes(pool.page_bytes) for page in (101, 150, 199)}
    for page, data in kept.items():
        pool.write(page, data)
    expected = executor.run([state.store.sequence().extend([1, 2, 3, 4])])["logits"]
    executor.run([state.extend([1, 2, 3])])
    for page in set(range(100, 200)) - set(kept):
        pool.release(page)
    np.testing.assert_allclose(executor.run([state.extend([4])])["logits"], expected, atol=1e-2)
    assert (mx.get_active_memory() - empty) / pool.page_bytes <= 16
    assert {page: pool.read(page) for page in kept} == kept


def test_a_pool_that_cannot_grow_is_left_as_it_was(executor, monkeypatch):
    pool, calls, evaluate = executor.pools[0], [], mx.eval
    kept = {page: np.random.default_rng(page).bytes(pool.page_bytes) for page in range(4)}
    for page, data in kept.items():
        pool.commit(page)
        pool.write(page, data)

    def third_fails(*arrays):
        calls.append(None)
        if len(calls) == 3:
            raise RuntimeError("[metal::malloc] Resource limit exceeded.")
        evaluate(*arrays)

    monkeypatch.setattr(mx, "eval", third_fails)
    with pytest.raises(api.InsufficientMemoryError, match="Resource limit"):
        pool.commit(4)
    assert {page: pool.read(page) for page in kept} == kept
    pool.commit(4)
    assert {page: pool.read(page) for page in kept} == kept


def test_the_wired_limit_bounds_what_a_model_may_take(monkeypatch):
    wired, asked = mx.get_active_memory() + 10**6, []
    facts = {"max_recommended_working_set_size": wired, "device_name": "Apple M2"}
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda device: facts)
    monkeypatch.setattr(mx, "set_wired_limit", asked.append)
    monkeypatch.setattr(mx, "set_memory_limit", asked.append)
    memory.set_limits()
    (gpu,) = memory.hardware()
    assert asked == [wired, wired]
    assert (gpu.name, gpu.kind, gpu.available_bytes) == ("Apple M2", "integrated", 10**6)
    assert gpu.total_bytes == wired


def test_a_busy_mac_offers_what_its_memory_pressure_counts(monkeypatch):
    """Of 16 GiB, 3 are wired and 1 is compressed. The GPU may have two thirds of it all."""
    pages = SimpleNamespace(total=16 << 30, available=6 << 30, active=6 << 30)
    facts = {"max_recommended_working_set_size": (32 << 30) // 3, "device_name": "Apple M2"}
    monkeypatch.setattr(psutil, "virtual_memory", lambda: pages)
    monkeypatch.setattr(system, "_memory_limits", tuple)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda device: facts)
    assert memory.usable_memory() == (32 << 30) // 3 - mx.get_active_memory()
    pages.active = 2 << 30
    assert memory.usable_memory() == (8 << 30) + mx.get_cache_memory()


@pytest.mark.parametrize(
    "name", [n for n, f in installed().formats.items() if isinstance(f, api.Format)]
)
def test_weights_lose_nothing_and_stay_near_their_size(name, device):
    table = Data(1).matrix(installed().formats[name], 256, 1024)
    graph = api.Graph({"rows": api.embed(table)}, 64)
    before = mx.get_active_memory()
    with closing(device.load(graph)) as weights, closing(weights.compile(K8V4, {})) as executor:
        taken, declared = mx.get_active_memory() - before, device.footprint(graph, K8V4).weights
        assert declared <= 1.04 * table.nbytes
        assert taken == pytest.approx(declared, abs=5 * 2**14)  # Metal rounds arrays up to pages
        rows, exact = executor.run([api.Span(range(64), 0, 64, [])])["rows"], table.floats()[:64]
        np.testing.assert_allclose(rows, exact, rtol=0, atol=2**-22 * np.abs(exact).max())
    assert mx.get_active_memory() <= before
