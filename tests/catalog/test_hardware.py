"""`magnitude hardware`, and the mistakes that other engines made in finding devices and memory."""

import json
from types import SimpleNamespace

import psutil
import pytest

from magnitude.api import Backend, Footprint
from magnitude.estimates.hardware import list_devices
from magnitude.estimates.models import assess
from magnitude.interfaces.registry import installed
from magnitude.loader import selection
from magnitude.loader.memory_budget import fit, memory_limit
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.speed.profile import DeviceProfile
from magnitude.utils import system
from tests.catalog.computers import GB, hardware

AUTO = EngineOptions()
SLOT, OTHER_SLOT, UUID = (0, 1, 0), (0, 2, 0), bytes(range(16))


def listing():
    return [(device.name, device.backends, device.used) for device in list_devices(AUTO)]


def card(name="Card", gigabytes=24, **address):
    return hardware(name, "discrete", gigabytes, **address)


@pytest.mark.parametrize(
    ("by_cuda", "by_vulkan"),
    [
        (card(pci=SLOT, uuid=UUID), card("Card (driver)", pci=SLOT, uuid=bytes(16))),
        (card(pci=SLOT, uuid=UUID), card("Card (driver)", uuid=UUID)),
        (card(pci=SLOT), card()),
    ],
)
def test_a_gpu_that_two_backends_see_counts_once(computer, by_cuda, by_vulkan):
    software = hardware("Software", "cpu", 1)
    computer.with_cpu(64).add("vulkan", 10, by_vulkan, software).add("cuda", 20, by_cuda)
    assert listing() == [
        ("Card", ["cuda", "vulkan"], True),
        ("Processor", ["cpu", "vulkan"], False),
    ]


@pytest.mark.parametrize("slots", [(SLOT, OTHER_SLOT), (None, None)])
def test_two_gpus_that_share_a_uuid_count_twice(computer, slots):
    twins = [card(pci=slot, uuid=UUID) for slot in slots]
    computer.add("vulkan", 10, *twins).add("cuda", 20, *twins)
    assert listing() == [("Card", ["cuda", "vulkan"], True), ("Card", ["cuda", "vulkan"], False)]


def test_every_card_is_measured_and_no_emulator_is_opened(computer):
    computer.with_cpu(64).add("software", 10, hardware("Emulated", "cpu", 1))
    computer.add("cuda", 20, card(pci=SLOT), card("Other", pci=OTHER_SLOT))
    _, second, processor = list_devices(AUTO)
    assert second.bandwidth_bytes_s and second.note.endswith("as cuda:1")
    assert processor.backends == ["cpu", "software"] and "software" not in computer.opened


def test_a_discrete_gpu_comes_before_an_integrated_one_and_is_named(computer, command):
    computer.with_cpu(64).add("first", 30, hardware("Built in", "integrated", 64))
    computer.add("second", 10, card(gigabytes=8))
    assert "Models run on Card." in command("hardware")[1]
    assert command("models")[1].startswith("Card (second), 7.2 GB usable")
    assert selection.open_device(installed(), AUTO)[1].name == "Card"


def test_with_a_discrete_gpu_at_hand_no_other_driver_is_loaded(computer):
    computer.add("cuda", 20, card())
    computer.backends.append(Backend(name="other", open=None, priority=10, present=pytest.fail))
    assert selection.open_device(installed(), AUTO)[0] == "cuda"


def test_a_gpu_that_cannot_be_opened_is_listed_with_the_reason(computer, command):
    computer.with_cpu(64).add("cuda", 20, card(), refusal="install the extra")
    output = command("hardware")[1]
    assert "Models run on Processor." in output
    assert "Card is not used: cuda: install the extra" in output
    _, output, errors = command("models")
    assert output.startswith("Processor (cpu)") and "install the extra" in errors


def test_unified_memory_counts_only_as_far_as_the_gpu_may_use_it(computer):
    """A Mac with 48 GB lets its GPU have 36."""
    computer.with_cpu(48, available=44).add("metal", 20, hardware("Chip", "integrated", 48, 36))
    found = {each.model: each for each in assess(AUTO).models}
    assert found["qwen3.6-27b:q6"].placement == "whole"
    assert [label for label, _ in found["qwen3.6-27b:q8"].layers] == ["cpu", "metal"]
    on_cpu = {each.model: each for each in assess(EngineOptions(backend="cpu")).models}
    assert on_cpu["qwen3.6-27b:q8"].placement == "whole"


def test_a_small_gpu_is_not_credited_with_the_computers_memory(computer):
    computer.with_cpu(256).add("cuda", 20, card(gigabytes=8))
    whole = [each for each in assess(AUTO).models if each.placement == "whole" and not each.needs]
    assert whole and all(each.download_bytes < 7.2 * GB for each in whole)


@pytest.mark.parametrize(
    ("host", "container", "usable"),
    [
        ({"available": 70 * GB}, {}, 32 * GB),
        ({"available": 30 * GB, "free": GB // 10}, {}, 30 * GB),
        ({"available": 30 * GB}, {"max": 8 * GB, "stat": f"anon {GB}\nfile {7 * GB}"}, 7 * GB),
    ],
    ids=["more available than total", "full of file cache", "the same in a container"],
)
def test_odd_readings_and_file_cache_refuse_no_model(
    hub, home, tmp_path, monkeypatch, host, container, usable
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=32 * GB, **host))
    monkeypatch.setattr(system, "_CGROUP", tmp_path)
    for name, content in container.items():
        (tmp_path / f"memory.{name}").write_text(str(content))
    (seen,) = installed().backends["cpu"].hardware()
    assert (seen.total_bytes, seen.available_bytes) == (container.get("max", 32 * GB), usable)
    footprint = Footprint(5 * GB, 0, [], 512)
    assert (
        fit(footprint, 4096, None, memory_limit(None, usable, seen.total_bytes), False).context
        == 4096
    )


def test_a_backends_odd_reading_is_clamped(computer):
    computer.add("gpu", 20, hardware("Card", "discrete", 10, available=500))
    assert list_devices(AUTO)[0].usable_bytes == assess(AUTO).usable_bytes == 9 * GB


def test_bandwidth_is_measured_once_unless_asked_for_again(computer, command):
    computer.with_cpu(64, available=10)
    assert list_devices(AUTO, measure=False)[0].bandwidth_bytes_s is None
    (device,) = json.loads(command("hardware", "--json")[1])
    assert (device["bandwidth_bytes_s"], device["usable_bytes"]) == (64 * GB, 9 * GB)
    computer.opened.clear()
    assert "64 GB/s" in command("hardware")[1] and not computer.opened
    assert "64 GB/s" in command("hardware", "--measure")[1] and computer.opened


@pytest.mark.parametrize("key", ["flags", "Features"])
def test_a_processors_speeds_are_kept_for_each_instruction_set(
    computer, tmp_path, monkeypatch, key
):
    computer.with_cpu(64).add("cuda", 20, card())
    monkeypatch.setattr(system, "_CPUINFO", info := tmp_path / "cpuinfo")

    def measured(features, forced="", megahertz=2000):
        info.write_text(f"cpu MHz\t\t: {megahertz}\n{key}\t\t: {features}\n")
        monkeypatch.setenv("MAGNITUDE_CPU_ISA", forced)
        computer.measured.clear()
        for backend in computer.backends:
            DeviceProfile(backend).rates(measure=True)
        return computer.measured

    assert measured("avx2") == ["Processor", "Card"]
    assert measured("avx2 amx_int8") == ["Processor"]
    assert measured("avx2 amx_int8", forced="avx2") == ["Processor"]
    assert measured("avx2", megahertz=3000) == []
