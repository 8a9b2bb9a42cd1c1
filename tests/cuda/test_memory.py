"""Memory is taken as conversations grow, given back when they end, and may run out."""

import gc
from contextlib import closing

import numpy as np
import pytest

from magnitude import api
from magnitude.kvcache.state import PageStore
from magnitude_plugins.backends.cuda import pages
from tests.cuda.filling import filled
from tests.gpus.graphs import K8V4, small_model

MIB = 1 << 20
SLACK = 8 * MIB
"""A real driver takes a little for itself."""


def free(gpu):
    return gpu.memory()[0]


def logits_of(executor, tokens):
    state = PageStore(executor.pools, 2**40).sequence()
    try:
        return executor.run([state.extend(tokens)])["logits"].copy()
    finally:
        state.release()


@pytest.fixture
def executor(device):
    with (
        closing(device.load(small_model())) as weights,
        closing(weights.compile(K8V4, {})) as executor,
    ):
        yield executor


def test_pages_come_from_the_driver_and_go_back_under_a_recorded_graph(gpu, executor):
    before, idle = logits_of(executor, [1, 2, 3]), free(gpu)
    (pool,) = executor.pools
    pages = range(400 * MIB // pool.page_bytes)
    for page in pages:
        pool.commit(page)
    assert 400 * MIB <= idle - free(gpu) <= 416 * MIB + SLACK
    for page in pages[1:]:
        pool.release(page)
    assert idle - free(gpu) <= 9 * 16 * MIB + SLACK
    pool.release(0)
    assert idle - free(gpu) <= SLACK
    assert np.array_equal(logits_of(executor, [1, 2, 3]), before)


def test_a_full_gpu_fails_one_request_and_one_load_and_then_recovers(gpu, device, executor):
    before = logits_of(executor, [4, 5])
    with filled(gpu):
        with pytest.raises(api.InsufficientMemoryError, match="GPU is out of memory"):
            logits_of(executor, [4, 5])
        with pytest.raises(api.InsufficientMemoryError, match="GPU is out of memory"):
            device.load(small_model(vocabulary=40_000))
    assert np.array_equal(logits_of(executor, [4, 5]), before)


def test_the_footprint_covers_what_is_taken_and_closing_returns_it(gpu, device):
    graph, idle = small_model(vocabulary=40_000), free(gpu)
    footprint = device.footprint(graph, K8V4)
    with closing(device.load(graph)) as weights, closing(weights.compile(K8V4, {})) as executor:
        executor.pools[0].commit(0)
        assert footprint.weights < idle - free(gpu) <= footprint.weights + footprint.workspace
    assert idle - free(gpu) <= SLACK


def test_the_peak_is_what_the_driver_gave_at_most(gpu, executor):
    (pool,) = executor.pools
    pages = range(200 * MIB // pool.page_bytes)
    peaks = []
    for used in (pages[: len(pages) // 2], pages, pages[:1]):
        for page in used:
            pool.commit(page)
        peaks.append((executor.peak_device_bytes(), free(gpu)))
        for page in used:
            pool.release(page)
    (half, free_at_half), (whole, free_at_whole), (later, _) = peaks
    assert whole - half >= 80 * MIB
    assert abs(whole - half - (free_at_half - free_at_whole)) <= SLACK
    assert later == whole


def test_a_model_that_is_dropped_without_being_closed_is_freed(gpu, device):
    idle = free(gpu)
    executor = device.load(small_model(vocabulary=40_000)).compile(K8V4, {})
    gc.collect()
    assert np.isfinite(logits_of(executor, [1])).all()
    del executor
    gc.collect()
    assert idle - free(gpu) <= SLACK


@pytest.mark.parametrize("staged_pages", [0.4, 1, 2.5])
def test_pages_that_share_copies_keep_their_own_bytes(executor, monkeypatch, staged_pages):
    """The rows are columns of a wider array, as they are for the disk and in a pipeline."""
    pool = executor.pools[0]
    monkeypatch.setattr(pages, "STAGING_BYTES", int(staged_pages * pool.page_bytes))
    for page in range(8):
        pool.commit(page)
    wide = np.random.default_rng(0).integers(256, size=(7, pool.page_bytes + 4), dtype=np.uint8)
    order, rows, back = [5, 0, 1, 2, 3, 7, 6], wide[:, 4:], np.zeros_like(wide)[:, 4:]
    pool.start_write(order, rows)()
    pool.start_write([], rows[:0])()
    assert [pool.read(page) for page in order] == [row.tobytes() for row in rows]
    pool.start_read(order, back)()
    assert np.array_equal(back, rows)


def test_a_page_without_memory_never_reaches_a_kernel(executor):
    with pytest.raises(ValueError, match="not committed"):
        executor.run([api.Span([1], 0, 1, [api.PageTable([3])])])
