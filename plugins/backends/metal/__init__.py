"""Apple's GPUs, through MLX. Elsewhere the same code runs on MLX's CPU build, for tests."""

import platform
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec

from magnitude.api import Backend, Device, Hardware, UnsupportedError, hookimpl, notice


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
    except ImportError as error:
        raise UnsupportedError(f"MLX cannot be loaded: {error}") from error

    runtime = shared_runtime()
    if not runtime.has_gpu:
        if _is_apple_silicon():
            raise UnsupportedError("MLX finds no Metal GPU on this Mac")
        notice("There is no Metal GPU here, so MLX runs on the CPU, slowly. This is for tests.")
    return MetalDevice(runtime, threads)


def _hardware() -> Sequence[Hardware]:
    if not _is_apple_silicon():
        return ()
    try:
        from .memory import hardware
    except ImportError:
        return ()
    return hardware()


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    register(
        Backend(
            name="metal", open=_open, priority=30, present=_is_apple_silicon, hardware=_hardware
        )
    )
