"""Which extra this computer's GPU needs. It asks the drivers, since nothing is installed yet."""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_int
from pathlib import Path

OLDEST_CAPABILITY, OLDEST_CUDA = 8, 13
"""What the cuda backend needs of a GPU and of its driver."""
DEVICES = Path("/dev")
_CAPABILITY_MAJOR = 75


def gpu_extra() -> str:
    """`cuda`, `vulkan` or nothing. A Mac needs none, as MLX is installed there anyway."""
    if sys.platform == "darwin":
        return ""
    windows = sys.platform == "win32"
    cuda, device = _library("nvcuda.dll" if windows else "libcuda.so.1"), c_int()
    if cuda and not cuda.cuInit(0) and not cuda.cuDeviceGet(byref(device), 0):
        major, version = c_int(), c_int()
        cuda.cuDeviceGetAttribute(byref(major), _CAPABILITY_MAJOR, device)
        cuda.cuDriverGetVersion(byref(version))
        recent = major.value >= OLDEST_CAPABILITY and version.value // 1000 >= OLDEST_CUDA
        return "cuda" if recent else "vulkan"
    # On Windows a GPU's driver brings the loader. Linux may have one for a software device alone.
    has_gpu = windows or any(DEVICES.glob("dri/renderD*")) or (DEVICES / "dxg").exists()
    return "vulkan" if has_gpu and _library("vulkan-1.dll" if windows else "libvulkan.so.1") else ""


def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None
