"""Apple's GPUs, through MLX. Elsewhere the same code runs on MLX's CPU build, for tests."""

import platform
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec

from magnitude.api import Backend, Device, Hardware, UnsupportedError, hookimpl, notice

_UNUSABLE = ImportError, RuntimeError
"""In a sandbox or a virtual machine, MLX may claim Metal and then fail to open the GPU."""


def _is_apple_silicon() -> bool:
    return (sys.platform, platform.machine()) == ("darwin", "arm64")


def _open(threads: int | None) -> Device:
    if not find_spec("mlx"):
        raise UnsupportedError(
            'MLX is not installed: run pip install ".[metal]" in Magnitude\'s folder'
        )
    try:
        from .device import MetalDevice
        from .runtime import shared_runtime

        runtime = shared_runtime()
        device = MetalDevice(runtime, threads)
    except _UNUSABLE as error:
        raise UnsupportedError(f"MLX cannot be used: {error}") from error
    if not runtime.has_gpu:
        if _is_apple_silicon():
            raise UnsupportedError("MLX finds no Metal GPU on this Mac")
        notice("There is no Metal GPU here, so MLX runs on the CPU, slowly. This is for tests.")
    return device


def _hardware() -> Sequence[Hardware]:
    if not _is_apple_silicon():
        return ()
    try:
        from .memory import hardware

        return hardware()
    except _UNUSABLE:
        return ()


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    register(
        Backend(
            name="metal", open=_open, priority=30, present=_is_apple_silicon, hardware=_hardware
        )
    )
