"""Lists NVIDIA GPUs through the driver's own libraries, so even without the cuda extra."""

import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p, create_string_buffer

from magnitude.api import Hardware, available_memory

_WINDOWS = sys.platform == "win32"
DRIVER = "nvcuda.dll" if _WINDOWS else "libcuda.so.1"
_MONITOR = "nvml.dll" if _WINDOWS else "libnvidia-ml.so.1"
_CONTEXT_BYTES = 512 << 20
"""Opening the GPU takes about this much of its memory."""
_INTEGRATED = 18
_PCI_DOMAIN_BUS_DEVICE = 50, 33, 34
_CAPABILITY_MAJOR_MINOR = 75, 76
_OLDEST_CAPABILITY, _OLDEST_CUDA = 8, 13


def has_driver() -> bool:
    return _library(DRIVER) is not None


def too_old(index: int) -> str | None:
    """Why no install of the cuda extra could use that GPU. One that is not there has no reason."""
    cuda, device, version = _library(DRIVER), c_int(), c_int()
    if cuda is None or cuda.cuInit(0) or cuda.cuDeviceGet(byref(device), index):
        return None
    major, minor = (_attribute(cuda, device, which) for which in _CAPABILITY_MAJOR_MINOR)
    if major < _OLDEST_CAPABILITY:
        return (
            f"this NVIDIA GPU has compute capability {major}.{minor}, and cuda needs "
            f"{_OLDEST_CAPABILITY}.0 (the RTX 30 series)"
        )
    cuda.cuDriverGetVersion(byref(version))
    if version.value // 1000 < _OLDEST_CUDA:
        return (
            f"the NVIDIA driver is for CUDA {version.value // 1000}, and cuda needs an update to "
            f"CUDA {_OLDEST_CUDA} (driver 580)"
        )
    return None


def list_gpus() -> list[Hardware]:
    cuda, count = _library(DRIVER), c_int()
    if cuda is None or cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(count)):
        return []
    return [_describe(cuda, index) for index in range(count.value)]


def _describe(cuda: ctypes.CDLL, index: int) -> Hardware:
    device, total = c_int(), c_size_t()
    name, uuid = create_string_buffer(256), create_string_buffer(16)
    cuda.cuDeviceGet(byref(device), index)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetUuid(uuid, device)
    cuda.cuDeviceTotalMem_v2(byref(total), device)
    domain, bus, slot = (_attribute(cuda, device, which) for which in _PCI_DOMAIN_BUS_DEVICE)
    integrated = _attribute(cuda, device, _INTEGRATED)
    if integrated:
        free = available_memory()
    elif (monitored := monitored_free_bytes((domain, bus, slot))) is None:
        free = _free_in_context(cuda, device)
    else:
        free = max(monitored - (0 if _is_open(cuda, device) else _CONTEXT_BYTES), 0)
    return Hardware(
        name=name.value.decode(errors="replace"),
        kind="integrated" if integrated else "discrete",
        total_bytes=total.value,
        available_bytes=free,
        pci=(domain, bus, slot),
        uuid=uuid.raw,
    )


def _attribute(cuda: ctypes.CDLL, device: c_int, which: int) -> int:
    value = c_int()
    cuda.cuDeviceGetAttribute(byref(value), which, device)
    return value.value


def _is_open(cuda: ctypes.CDLL, device: c_int) -> bool:
    flags, active = c_int(), c_int()
    cuda.cuDevicePrimaryCtxGetState(device, byref(flags), byref(active))
    return bool(active.value)


def monitored_free_bytes(pci: tuple[int, int, int]) -> int | None:
    """Asks the management library, which needs no context. Making one is slow, and takes memory."""
    monitor, handle, sizes = _library(_MONITOR), c_void_p(), (c_uint64 * 3)()
    if monitor is None or monitor.nvmlInit_v2():
        return None
    address = "{:08x}:{:02x}:{:02x}.0".format(*pci)
    absent = monitor.nvmlDeviceGetHandleByPciBusId_v2(address.encode(), byref(handle))
    failed = absent or monitor.nvmlDeviceGetMemoryInfo(handle, sizes)
    monitor.nvmlShutdown()
    _total, free, _used = sizes
    return None if failed else int(free)


def _free_in_context(cuda: ctypes.CDLL, device: c_int) -> int:
    context, free, total = c_void_p(), c_size_t(), c_size_t()
    if cuda.cuDevicePrimaryCtxRetain(byref(context), device):
        return 0
    cuda.cuCtxPushCurrent_v2(context)
    cuda.cuMemGetInfo_v2(byref(free), byref(total))
    cuda.cuCtxPopCurrent_v2(byref(context))
    cuda.cuDevicePrimaryCtxRelease_v2(device)
    return free.value


def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None
