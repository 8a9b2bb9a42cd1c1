"""Plain torch, a few lines an op: the oracle for every other backend's kernels."""

from collections.abc import Callable
from importlib.util import find_spec

from magnitude.api import Backend, Device, UnsupportedError, hookimpl


def _open(threads: int | None) -> Device:
    if not find_spec("torch"):
        raise UnsupportedError("the reference backend needs PyTorch: pip install torch")
    from .device import ReferenceDevice

    return ReferenceDevice(threads)


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    register(Backend(name="reference", open=_open))
