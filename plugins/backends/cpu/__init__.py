"""C kernels, compiled on this computer for its CPU and the model's shapes."""

from collections.abc import Callable

from magnitude.api import Backend, Device, hookimpl

from .hardware import list_cpu


def _open(threads: int | None) -> Device:
    from .device import CpuDevice

    return CpuDevice(threads)


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    register(Backend(name="cpu", open=_open, priority=0, hardware=list_cpu))
