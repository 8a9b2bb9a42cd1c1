"""The memory of integrated GPUs, from the heaps that their drivers describe."""

from copy import copy

import numpy as np
import pytest

import magnitude
from magnitude_plugins.backends.vulkan import adapters, vk
from magnitude_plugins.backends.vulkan.device import VulkanDevice
from tests.core.tiny import CONTEXT, write_tiny
from tests.placement.test_unasked import install, nearly_enough

GIB = 1 << 30
LOCAL, SHARED = vk.DEVICE_LOCAL, vk.HOST_MAPPED


@pytest.fixture
def described(adapter, monkeypatch, tmp_path):
    def describe(heaps, ram, available, set_aside=None, kind="integrated", budgets=None):
        """Sizes are in GiB. `set_aside` is what Linux says of the carve-out: its size and use."""
        memories, budget = vk.Memories(type_count=len(heaps), heap_count=len(heaps)), vk.Budget()
        for index, (flags, size) in enumerate(heaps):
            memories.types[index].flags, memories.types[index].heap = flags, index
            memories.heaps[index].nbytes = size * GIB
            budget.allowed[index] = (budgets[index] if budgets else size) * GIB
        gpu = copy(adapter)
        gpu.kind, gpu.pci, gpu._memories = kind, (0, 0xC5, 0), lambda: (memories, budget)
        gpu._extensions = {"VK_EXT_memory_budget"}
        monkeypatch.setattr(adapters, "_PCI_DEVICES", tmp_path)
        monkeypatch.setattr(adapters, "total_memory", lambda: ram * GIB)
        monkeypatch.setattr(adapters, "available_memory", lambda: available * GIB)
        (folder := tmp_path / "0000:c5:00.0").mkdir()
        for name, size in zip(("total", "used"), set_aside or (), strict=False):
            (folder / f"mem_info_vram_{name}").write_text(f"{size * GIB}\n")
        return gpu.available_memory({}) / GIB

    return describe


@pytest.mark.parametrize(
    ("heaps", "ram", "available", "set_aside", "expected"),
    [
        ([(SHARED, 21), (LOCAL, 43)], 127, 120, (1, 0), 64),
        ([(SHARED, 40), (LOCAL, 81)], 127, 70, (1, 0), 71),
        ([(SHARED, 32), (LOCAL, 64)], 64, 20, (64, 1), 83),
        ([(SHARED, 67), (LOCAL, 134)], 32, 28, (96, 1), 123),
        ([(LOCAL, 32), (SHARED, 16), (LOCAL, 64)], 32, 20, None, 100),
        ([(LOCAL, 24)], 32, 10, None, 10),
    ],
    ids=[
        "Linux allows half",
        "the system is busy",
        "a carve-out beside a busy system",
        "more allowed than there is",
        "Windows divides a carve-out",
        "Intel",
    ],
)
def test_an_integrated_gpu(described, heaps, ram, available, set_aside, expected):
    assert described(heaps, ram, available, set_aside) == expected


def test_a_card_has_only_its_own_memory(described):
    assert described([(LOCAL, 16), (SHARED, 32)], 64, 60, (16, 0), "discrete") == 16


def test_a_budget_below_zero_is_none(described):
    assert described([(LOCAL, 1), (SHARED, 8)], 64, 60, budgets=(-1, 8)) == 8


@pytest.mark.full
def test_two_cards_hold_a_model_unasked(adapter, device, tmp_path, monkeypatch, caplog):
    path, tokens = write_tiny(tmp_path / "tiny.gguf"), list(range(40, 48))
    options = {"kv": "f16", "draft": "none"}
    with magnitude.load(path, backend="vulkan", **options) as engine:
        expected = engine.logits(tokens)
    size = nearly_enough(path, device, CONTEXT)
    monkeypatch.setattr(VulkanDevice, "available_memory", lambda _: size)
    install(monkeypatch, "vulkan", [size, size], lambda _: VulkanDevice(adapter, 2))
    with magnitude.load(path, **options) as engine:
        assert "Running with layers 1-1 on vulkan:0, layers 2-2 on vulkan:1." in caplog.messages
        # The norm after the cut is a kernel of its own, where the whole model fuses it.
        assert np.abs(engine.logits(tokens) - expected).max() < 0.01 * np.abs(expected).max()
