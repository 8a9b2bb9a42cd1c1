"""The processors and memory that this process may use."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Physical cores, within the affinity mask and any container quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if len(quota) == 2 and min(quota) > 0:
        cores = min(cores, math.floor(quota[0] / quota[1]))
    return max(cores, 1)


def available_memory() -> int:
    """Bytes that can be taken without swapping. File cache counts, since the system reclaims it."""
    system = psutil.virtual_memory()
    available: int = min(system.available, system.total)
    for limit_file, stat_file, used_key in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        if limit := _numbers(limit_file):
            words = _words(stat_file)
            used = int(words[words.index(used_key) + 1]) if used_key in words else 0
            available = min(available, limit[0] - used)
    return max(available, 0)


def _words(name: str) -> list[str]:
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []


def _numbers(*names: str) -> list[int]:
    """Empty where the files are absent or say `max`."""
    try:
        return [int(word) for name in names for word in _words(name)]
    except ValueError:
        return []
