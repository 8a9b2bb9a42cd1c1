"""Reads each GPU's temperature through NVML, which comes with the driver."""

import ctypes
import sys
from functools import cache

_LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
_DIE_SENSOR = 0


@cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    return None if library.nvmlInit_v2() else library


def temperatures() -> list[float]:
    """The temperatures of the GPUs that answer. Every NVML call returns 0 for success."""
    nvml, count = _library(), ctypes.c_uint()
    if nvml is None or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return []
    readings = []
    for index in range(count.value):
        device, degrees = ctypes.c_void_p(), ctypes.c_uint()
        if not (
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device))
            or nvml.nvmlDeviceGetTemperature(device, _DIE_SENSOR, ctypes.byref(degrees))
        ):
            readings.append(float(degrees.value))
    return readings
