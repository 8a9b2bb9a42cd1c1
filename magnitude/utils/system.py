"""The CPU cores and memory that this process may use."""

import ctypes
import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_CPUINFO = Path("/proc/cpuinfo")
_CPUS = Path("/sys/devices/system/cpu")
_SYSCTL = ("/usr/sbin/sysctl", "hw")
_FULL_CAPACITY = 1024


def usable_cores() -> int:
    """Physical cores, within the affinity mask and any container quota.

    Cores of less than half the others' speed are left out. Decoding gives a thread only a few tasks
    at a time, so all would wait for the slow core's last one.
    """
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "darwin":
        cores -= _efficiency_cores()
    if hasattr(os, "sched_getaffinity"):
        speeds = [_capacity(number) for number in os.sched_getaffinity(0)]
        cores = min(cores, sum(2 * speed >= max(speeds) for speed in speeds))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if len(quota) == 2 and min(quota) > 0:
        cores = min(cores, math.floor(quota[0] / quota[1]))
    return max(cores, 1)


def cpu_features() -> list[str]:
    """The architecture, and on Linux its extensions."""
    with suppress(OSError), _CPUINFO.open(errors="replace") as lines:
        for key, _, names in (line.partition(":") for line in lines):
            if key.strip() in ("flags", "Features"):
                return [platform.machine(), *sorted(names.split())]
    return [platform.machine()]


def total_memory() -> int:
    """The computer's memory in bytes, within any container's limit."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    """The bytes that a model can have, as the system counts them. macOS keeps file cache and idle
    programs in active pages, and its memory pressure counts all that it could drop or compress."""
    system = psutil.virtual_memory()
    return _within_limits(system.available + (system.active if sys.platform == "darwin" else 0))


def unused_memory() -> int:
    """The bytes that can be taken from no other program. File cache counts, as it is reclaimed."""
    return _within_limits(psutil.virtual_memory().available)


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB for reuse. Other allocators return them unasked."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def _within_limits(size: int) -> int:
    left = (limit - used for limit, used in _memory_limits())
    return max(min([size, psutil.virtual_memory().total, *left]), 0)


def _efficiency_cores() -> int:
    """Apple's are found by name, since a chip's second kind of core may also be a fast one."""
    listing = subprocess.run(_SYSCTL, stdin=subprocess.DEVNULL, capture_output=True).stdout.decode()
    values = dict(re.findall(r"^hw\.(perflevel\S+): (.*?)\s*$", listing, re.MULTILINE))
    slow = (key.removesuffix("name") for key, value in values.items() if value == "Efficiency")
    return sum(int(values[f"{level}physicalcpu"]) for level in slow)


def _capacity(cpu: int) -> int:
    """Linux's measure of a processor's speed, which it gives only where they may differ."""
    try:
        return int((_CPUS / f"cpu{cpu}" / "cpu_capacity").read_bytes())
    except OSError:
        return _FULL_CAPACITY


def _memory_limits() -> Iterator[tuple[int, int]]:
    """The cgroup's limits, each with the bytes that are in use and cannot be reclaimed."""
    for limit_file, stat_file, used_key in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        if limit := _numbers(limit_file):
            words = _words(stat_file)
            yield limit[0], int(words[words.index(used_key) + 1]) if used_key in words else 0


def _words(name: str) -> list[str]:
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []


def _numbers(*names: str) -> list[int]:
    """The numbers in these cgroup files; none where the files are absent or say `max`."""
    try:
        return [int(word) for name in names for word in _words(name)]
    except ValueError:
        return []
