"""Compute shaders, compiled on this computer for its GPU and the model's shapes."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from magnitude.api import Backend, Device, Hardware, UnsupportedError, hookimpl

_DEVICE_FILES = "dri/renderD*", "nvidiactl", "dxg"


def _may_have_gpu() -> bool:
    """Asking Vulkan loads every driver, which is slow. Macs have a better backend."""
    if sys.platform == "linux":
        return any(any(Path("/dev").glob(pattern)) for pattern in _DEVICE_FILES)
    return sys.platform != "darwin"


def _present() -> bool:
    if not _may_have_gpu():
        return False
    from .adapters import find_adapters

    try:
        return find_adapters()[0].kind != "cpu"
    except UnsupportedError:
        return False


def _hardware() -> Sequence[Hardware]:
    from .adapters import find_adapters

    try:
        return [adapter.hardware() for adapter in find_adapters() if not adapter.lacks]
    except UnsupportedError:
        return ()


def _open(threads: int | None, index: int = 0) -> Device:
    from .adapters import find_adapters
    from .device import VulkanDevice

    adapters = find_adapters()
    usable = [adapter for adapter in adapters if not adapter.lacks]
    return VulkanDevice(usable[index] if index else adapters[0], threads)


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    register(
        Backend(
            name="vulkan",
            open=_open,
            open_numbered=_open,
            priority=10,
            present=_present,
            hardware=_hardware,
        )
    )
