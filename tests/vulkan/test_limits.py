"""Drivers' limits on time, sizes and memory, and the checks that guard the other tests."""

import gc
from contextlib import closing
from copy import copy

import numpy as np
import pytest

from magnitude import api
from magnitude.testing.cases.case import Data
from magnitude_plugins.backends.vulkan import commands
from magnitude_plugins.backends.vulkan.chip import Chip
from magnitude_plugins.backends.vulkan.commands import Spot
from magnitude_plugins.backends.vulkan.driver import Gpu
from magnitude_plugins.backends.vulkan.pages import SLAB_BYTES, SPARE_SLABS
from magnitude_plugins.backends.vulkan.recording import Call, divided
from magnitude_plugins.backends.vulkan.source import literal, member
from tests.gpus.graphs import K8V4, matrix
from tests.support.resources import missing_tool
from tests.vulkan.conftest import has_validation_layer

MIB = 1 << 20


def matmul():
    data = Data(8)
    return api.Graph({"out": api.linear(data.normal(256), matrix(data, "Q4_K", 256, 256))}, 8)


def result(device, graph):
    with closing(device.load(graph)) as weights, closing(weights.compile(K8V4, {})) as executor:
        return executor.run([api.Span([3], 0, 1, [])])["out"]


def test_the_validation_layer_is_heard(software, adapter, capfd):
    if not has_validation_layer():
        missing_tool("the validation layer (vulkan-validationlayers)")
    gpu = Gpu(adapter, adapter.chip)
    with gpu.borrowed(64) as a, gpu.borrowed(64) as b, gpu.recording() as never_submitted:
        never_submitted.copy(Spot(a), Spot(b), 128)
    assert "Validation Error" in capfd.readouterr().out


def test_no_submission_holds_more_work_than_allowed():
    calls = [Call(None, [i], range(100), work, True) for i, work in enumerate([3, 4, 95, 1, 9])]
    submissions = divided(calls, 10, 4)
    assert max(sum(call.work for call in each) for each in submissions) <= 10
    done = [(c.addresses[0], block) for each in submissions for c in each for block in c.blocks]
    assert done == [(index, block) for index in range(5) for block in range(100)]


@pytest.mark.parametrize(("filling", "sizes"), [(30, [30, 30, 30, 10]), (60, [50, 50])])
def test_slices_fill_the_gpu_where_they_are_large_enough(filling, sizes):
    submissions = divided([Call(None, [], range(100), 11, True)], 10, filling)
    assert [len(call.blocks) for each in submissions for call in each] == sizes


def test_cutting_submissions_and_dispatches_changes_no_result(device, monkeypatch):
    graph, submitted, submit = matmul(), [], Gpu.submit
    monkeypatch.setattr(Gpu, "submit", lambda *each: submitted.append(1) or submit(*each))
    expected, whole = result(device, graph), len(submitted)
    monkeypatch.setattr(commands, "_MOST_BLOCKS", 1)
    assert np.array_equal(result(device, graph), expected)
    monkeypatch.setattr(Chip, "work_at_once", 1e4)
    assert np.array_equal(result(device, graph), expected)
    assert len(submitted) > 3 * whole


def test_a_step_is_recorded_once(device, monkeypatch):
    with (
        closing(device.load(matmul())) as weights,
        closing(weights.compile(K8V4, {})) as executor,
    ):
        first = executor.run([api.Span([3], 0, 1, [])])["out"]
        monkeypatch.delattr(commands.Commands, "dispatch")
        assert not np.array_equal(executor.run([api.Span([4], 1, 1, [])])["out"], first)


def test_weights_are_spread_over_buffers_that_the_driver_allows(adapter, device):
    gpu = Gpu(small := copy(adapter), adapter.chip)
    small.largest_buffer = 3 * MIB
    blocks, spots = gpu.allocate_all(dict.fromkeys("abcde", MIB + 1))
    assert [block.nbytes // MIB for block in blocks] == [2, 2, 1]
    assert len({spot.address for spot in spots.values()}) == 5
    assert not any(spot.address % 16 for spot in spots.values())
    gpu.free(*blocks)
    with pytest.raises(api.UnsupportedError, match="in one piece"):
        gpu.allocate_all({"fits": MIB, "does not": 4 * MIB})
    assert not gpu.taken.total()


def test_pages_come_and_go_and_memory_may_run_out(adapter, device, monkeypatch):
    data, gpu = Data(8), device._gpu
    graph = api.Graph({"out": api.scan("linear", 0.5, data.normal(1 << 12))}, 8)
    gc.collect()
    idle = gpu.taken.total()
    with closing(device.load(graph)) as weights, closing(weights.compile(K8V4, {})) as executor:
        (pool,), loaded = executor.pools, gpu.taken.total()
        pages = range(5 * SLAB_BYTES // pool.page_bytes)
        for page in pages:
            pool.commit(page)
        assert gpu.taken.total() - loaded == 5 * SLAB_BYTES
        with monkeypatch.context() as patch:
            patch.setattr(adapter, "free_bytes", lambda taken: dict.fromkeys(taken, 0))
            with pytest.raises(api.InsufficientMemoryError, match="has no room"):
                pool.commit(len(pages))
        with pytest.raises(ValueError, match="not committed"):
            executor.run([api.Span([1], 0, 1, [api.PageTable([len(pages)])])])
        for page in pages[1:]:
            pool.release(page)
        assert gpu.taken.total() - loaded == (1 + SPARE_SLABS) * SLAB_BYTES
        assert np.isfinite(executor.run([api.Span([1], 0, 1, [api.PageTable([0])])])["out"]).all()
        pool.release(0)
        assert gpu.taken.total() == loaded
    assert gpu.taken.total() == idle


def test_a_model_that_is_dropped_without_being_closed_is_freed(device):
    gc.collect()
    idle = device._gpu.taken.total()
    executor = device.load(matmul()).compile(K8V4, {})
    gc.collect()
    assert np.isfinite(executor.run([api.Span([3], 0, 1, [])])["out"]).all()
    del executor
    gc.collect()
    assert device._gpu.taken.total() == idle


def test_text_from_outside_cannot_become_source():
    with pytest.raises(ValueError, match="format code"):
        literal("1); evil(")
    with pytest.raises(api.UnsupportedError, match="nothing named"):
        member("F", "exp); evil(0")
    with pytest.raises(api.UnsupportedError, match="nan"):
        literal(float("nan"))
