"""Tests run on Mesa's software device, lavapipe, with the validation layer. With `--backend vulkan`
they run on the device that the backend would take."""

import ctypes
import os
from unittest import mock

import pytest

from magnitude import api
from magnitude.testing import schedules
from magnitude.testing.schedules import Feed
from magnitude_plugins.backends.vulkan import adapters, vk
from magnitude_plugins.backends.vulkan.device import VulkanDevice
from tests.support.resources import missing_tool

VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
}
list_anew = adapters.list_adapters.__wrapped__


def validated_adapters():
    """Of a new instance, since only that takes the layer."""
    with mock.patch.dict(os.environ, VALIDATION):
        try:
            return list_anew()
        except api.UnsupportedError:
            return []


def has_validation_layer():
    """The loader silently leaves out a layer that only the environment asks for."""
    description = ctypes.c_char * 520  # VkLayerProperties, which starts with the name
    layers = vk.listed(vk.function("EnumerateInstanceLayerProperties"), description)
    return VALIDATION["VK_INSTANCE_LAYERS"].encode() in [layer.value for layer in layers]


def software_adapter():
    return next((each for each in validated_adapters() if each.kind == "cpu"), None)


@pytest.fixture(scope="session")
def adapter(request):
    if "vulkan" in (request.config.getoption("--backend") or ()):
        return adapters.find_adapters()[0]
    return software_adapter() or missing_tool("lavapipe (mesa-vulkan-drivers)")


@pytest.fixture
def real_gpu(adapter):
    if adapter.kind == "cpu":
        pytest.skip("needs a GPU, and --backend vulkan")


@pytest.fixture
def software(adapter):
    if adapter.kind != "cpu":
        pytest.skip("is about lavapipe")


@pytest.fixture
def device(adapter, capfd, monkeypatch):
    """It is also the one that the name `vulkan` opens. The layer prints what it finds."""
    monkeypatch.setattr(adapters, "list_adapters", lambda: [adapter])
    yield VulkanDevice(adapter, 2)
    assert "Validation" not in (printed := capfd.readouterr().out), printed


def at_every_size(run):
    first, second = run.store.sequence(), run.store.sequence()
    run.step(Feed(first, 3, speculative=2, wrong=1), Feed(second, 1))
    first.keep(2)
    run.step(Feed(first, 130, outputs=4, speculative=2), Feed(second, 3))
    run.step(Feed(second, 9), Feed(first, 2))
    run.step(Feed(first, 1))


@pytest.fixture
def briefly(adapter, monkeypatch):
    """Lavapipe is slow, so it gets one schedule, which uses every size of kernel."""
    if adapter.kind == "cpu":
        monkeypatch.setattr(schedules, "SCHEDULES", {"at every size": at_every_size})


def backend_of(device):
    return api.Backend(name="vulkan", open=lambda threads: device)
