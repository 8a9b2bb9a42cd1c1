"""Peak memory: the process's, and that of a device with its own."""

import re
import sys
from pathlib import Path

import psutil


def peak_memory_bytes() -> int:
    """The most physical memory that this process has held, mapped files included."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    else:
        import resource

        # Linux carries ru_maxrss across exec, so it may be the peak of whatever started us.
        status = Path("/proc/self/status")
        if status.exists() and (match := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
            return int(match[1]) * 1024
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
