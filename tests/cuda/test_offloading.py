"""Expert offloading, with the CPU's help."""

import ctypes
import platform

import pytest

from magnitude_plugins.backends.gpu import HOST_BUSY, ExpertCache, Merge
from tests.gpus import offloading


@pytest.mark.full  # By default, vulkan runs the code that they share.
@offloading.cases()
def test_the_results_are_the_whole_models(device, monkeypatch, misses, memory, slots, steps):
    offloading.check(device, monkeypatch, misses, memory, slots, steps)


@pytest.mark.full
@pytest.mark.parametrize("misses", ["uploaded", "computed"])
def test_widths_that_are_no_multiple_of_a_tile(device, misses):
    offloading.check_odd_widths(device, misses)


@pytest.mark.full
def test_experts_in_act_order(device):
    offloading.check_act_order(device)


@pytest.mark.full
def test_a_failed_read_leaves_no_wrong_expert(device, monkeypatch):
    offloading.check_a_failed_read(device, monkeypatch)


@pytest.mark.full
def test_checking_and_tuning_kernels(device, monkeypatch):
    offloading.check_tuning(device, monkeypatch)


@pytest.mark.full
def test_under_windows_driver_no_kernel_waits_for_the_cpu(device, monkeypatch):
    def exchange(cache, point, rows, exchange=ExpertCache.exchange):
        exchange(cache, point, rows)
        if isinstance(point, Merge):
            assert not ctypes.c_int32.from_address(cache.places[HOST_BUSY]).value

    monkeypatch.setattr(platform, "release", lambda: "6.6.87-microsoft-standard")
    monkeypatch.setattr(ExpertCache, "exchange", exchange)
    offloading.check(device, monkeypatch, "computed", "pinned", 2, offloading.short_steps)
