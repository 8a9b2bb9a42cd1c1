"""On a pretend computer with 16 cores and 48 GB free, inside pretend containers."""

import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from magnitude.utils import system

GB = 10**9


@pytest.fixture
def contain(tmp_path, monkeypatch):
    memory = SimpleNamespace(total=64 * GB, available=48 * GB, active=10 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 32 if logical else 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(32), raising=False)
    monkeypatch.setattr(system, "_CGROUP", tmp_path)
    monkeypatch.setattr(system, "_CPUS", tmp_path)
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="linux"))

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
        ({"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}, 3),
        ({"cpu/cpu.cfs_period_us": 100000}, 16),
    ],
    ids=str,
)
def test_cores_within_a_quota(contain, files, cores):
    contain(files)
    assert system.usable_cores() == cores


def test_cores_within_the_affinity_mask(contain, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 2, 4})
    assert system.usable_cores() == 3


@pytest.mark.parametrize(
    ("capacities", "allowed", "cores"),
    [
        ([414] * 4 + [1024] * 4, range(8), 4),
        ([414] * 4 + [1024] * 4, range(3), 3),
        ([718] * 6 + [1024] * 6, range(12), 12),
    ],
    ids=["little cores", "only little cores", "middling cores"],
)
def test_much_slower_cores_are_left_out(contain, monkeypatch, capacities, allowed, cores):
    contain({f"cpu{number}/cpu_capacity": value for number, value in enumerate(capacities)})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: allowed)
    assert system.usable_cores() == cores


@pytest.mark.parametrize(
    ("levels", "cores"),
    [({"Performance": 12, "Efficiency": 4}, 12), ({"Super": 6, "Performance": 10}, 16), ({}, 16)],
    ids=str,
)
def test_a_macs_efficiency_cores_are_left_out(contain, monkeypatch, levels, cores):
    listing = "hw.ncpu: 16\n" + "".join(
        f"hw.perflevel{level}.physicalcpu: {count}\nhw.perflevel{level}.name: {name}\n"
        for level, (name, count) in enumerate(levels.items())
    )
    monkeypatch.setattr(system, "_SYSCTL", [sys.executable, "-c", f"print({listing!r})"])
    monkeypatch.delattr(os, "sched_getaffinity")
    system.sys.platform = "darwin"
    assert system.usable_cores() == cores


@pytest.mark.parametrize(
    ("files", "gigabytes"),
    [
        ({}, 48),
        ({"memory.max": "max"}, 48),
        ({"memory.max": 100 * GB}, 48),
        ({"memory.max": 8 * GB}, 8),
        ({"memory.max": 8 * GB, "memory.stat": f"anon_thp 7\nanon {GB}\nfile {6 * GB}"}, 7),
        ({"memory.max": GB, "memory.stat": f"anon {2 * GB}"}, 0),
        ({"memory/memory.limit_in_bytes": 2**63 - 4096}, 48),
        ({"memory/memory.limit_in_bytes": 4 * GB, "memory/memory.stat": f"total_rss {GB}"}, 3),
    ],
    ids=str,
)
def test_memory_within_a_limit(contain, files, gigabytes):
    contain(files)
    assert system.available_memory() == gigabytes * GB


def test_macos_counts_what_it_could_drop_or_compress(contain):
    system.sys.platform = "darwin"
    assert (system.available_memory(), system.unused_memory()) == (58 * GB, 48 * GB)
