"""Describes the CPU, without a compiler."""

import platform
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from magnitude.api import Hardware, available_memory, total_memory


def list_cpu() -> list[Hardware]:
    total, available = total_memory(), available_memory()
    return [Hardware(name=cpu_name(), kind="cpu", total_bytes=total, available_bytes=available)]


def cpu_name() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(query, text=True).strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
