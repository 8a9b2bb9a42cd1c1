"""What `--backend auto` and `--backend cuda` say on computers with and without an NVIDIA driver."""

from types import SimpleNamespace

import pytest

from magnitude.api import UnsupportedError
from magnitude.interfaces.registry import installed
from magnitude.loader import selection
from magnitude.loader.options import EngineOptions
from magnitude_plugins.backends import cuda, vulkan


@pytest.fixture(autouse=True)
def without_vulkan(monkeypatch):
    """It would take the same GPU."""
    monkeypatch.setattr(vulkan, "_may_have_gpu", lambda: False)


def opened(backend="auto"):
    return selection.open_device(installed(), EngineOptions(backend=backend))[0]


def test_without_a_driver_auto_is_silent_and_asking_for_it_is_refused(monkeypatch, caplog):
    monkeypatch.setattr(cuda.hardware, "DRIVER", "no-such-driver")
    assert opened() == "cpu"
    assert not caplog.records
    with pytest.raises(UnsupportedError, match="no NVIDIA driver"):
        opened("cuda")


def install_driver(monkeypatch, capability, version):
    """One GPU, and no cuda extra."""

    def answer(target, value):
        target._obj.value = value
        return 0

    attributes = {75: capability[0], 76: capability[1]}
    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=lambda count: 0,
        cuDeviceGet=lambda device, index: 0,
        cuDeviceGetAttribute=lambda value, which, device: answer(value, attributes[which]),
        cuDriverGetVersion=lambda value: answer(value, version),
    )
    monkeypatch.setattr(cuda.hardware, "_library", lambda name: driver)
    monkeypatch.setattr(cuda, "find_spec", lambda name: None)


def test_with_a_driver_but_no_extra_auto_says_how_to_get_it(monkeypatch, caplog):
    install_driver(monkeypatch, (8, 6), 13000)
    assert opened() == "cpu"
    assert 'pip install ".[cuda]"' in caplog.text


@pytest.mark.parametrize(
    ("capability", "version", "cause"),
    [((7, 5), 13000, "compute capability 7.5"), ((8, 9), 12080, "driver is for CUDA 12")],
)
def test_what_is_too_old_is_sent_to_vulkan(capability, version, cause, monkeypatch, caplog):
    install_driver(monkeypatch, capability, version)
    assert opened() == "cpu"
    assert cause in caplog.text
    assert 'pip install ".[vulkan]"' in caplog.text
    assert ".[cuda]" not in caplog.text
    with pytest.raises(UnsupportedError, match=f"{cause}.*vulkan"):
        opened("cuda")


def test_auto_takes_the_gpu(real_gpu):
    assert opened() == "cuda"
