"""CUDA kernels, compiled on this computer for its NVIDIA GPU and the model's shapes."""

from collections.abc import Callable
from importlib.util import find_spec

from magnitude.api import Backend, Device, UnsupportedError, hookimpl

from .hardware import DRIVER, has_driver, list_gpus, too_old
from .temperature import temperatures


def _open(threads: int | None, index: int = 0) -> Device:
    if not has_driver():
        raise UnsupportedError(f"no NVIDIA driver is installed ({DRIVER} is missing)")
    if reason := too_old(index):
        raise UnsupportedError(
            f"{reason}. The vulkan backend runs on older GPUs and drivers, and comes with "
            'pip install ".[vulkan]" in Magnitude\'s folder.'
        )
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        raise UnsupportedError(
            "this computer has an NVIDIA driver, but Magnitude was installed without its cuda "
            'extra. To use the GPU, run pip install ".[cuda]" in Magnitude\'s folder.'
        )
    from .device import CudaDevice
    from .driver import Gpu

    return CudaDevice(Gpu(index), threads)


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    register(
        Backend(
            name="cuda",
            open=_open,
            open_numbered=_open,
            priority=20,
            present=has_driver,
            hardware=list_gpus,
            temperatures=temperatures,
        )
    )
