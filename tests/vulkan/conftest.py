"""Tests run on Mesa's software device with the validation layer, or, with `--backend vulkan`, on
the device that the backend would take."""

import pytest

from magnitude import api
from magnitude_plugins.backends.vulkan import adapters
from magnitude_plugins.backends.vulkan.device import VulkanDevice

VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
}


@pytest.fixture(scope="session")
def asked_for(request):
    return "vulkan" in (request.config.getoption("--backend") or ())


@pytest.fixture(scope="session")
def adapter(asked_for):
    if asked_for:
        return adapters.find_adapters()[0]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in VALIDATION.items():
            patch.setenv(name, value)
        try:
            found = adapters.list_adapters.__wrapped__()  # a new instance, which has the layer
        except api.UnsupportedError:
            found = []
    software = next((each for each in found if each.kind == "cpu"), None)
    return software or pytest.skip("needs lavapipe and Vulkan's validation layer")


@pytest.fixture
def real_gpu(adapter):
    if adapter.kind == "cpu":
        pytest.skip("needs a GPU, and --backend vulkan")


@pytest.fixture
def device(adapter, capfd):
    """The validation layer prints what it finds."""
    yield VulkanDevice(adapter, 2)
    assert "Validation" not in (printed := capfd.readouterr().out), printed


def backend_of(device):
    return api.Backend(name="vulkan", open=lambda threads: device)
