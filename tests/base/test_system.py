import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from qcandle.base import system

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these settings are Linux's")
CORES = {
    f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)
}


@pytest.mark.parametrize(
    ("allowed", "files", "threads"),
    [
        (range(16), {"/sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ((0, 1, 8), {}, 2),
        (range(16), {"/proc/self/cgroup": "0::/a/b", "/sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        (
            range(16),
            {"/sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000", "/sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
    ],
)
def test_default_threads_respect_cores_affinity_and_quota(monkeypatch, allowed, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(allowed))
    monkeypatch.setattr(system, "_read", lambda path: (CORES | files).get(str(path), ""))
    assert system.default_threads() == threads


def test_free_memory_respects_the_cgroup(monkeypatch):
    files = {"/proc/meminfo": "MemAvailable:   8000 kB", "/sys/fs/cgroup/memory.max": "max"}
    monkeypatch.setattr(system, "_read", lambda path: files.get(str(path), ""))
    assert system.available_memory() == 8000 * 1024
    files |= {"/sys/fs/cgroup/memory.max": "5000", "/proc/self/status": "RssAnon:   1 kB"}
    assert system.available_memory() == 5000 - 1024


VM_STAT = """Mach Virtual Memory Statistics: (page size of 16384 bytes)
Pages free:                                4000.
Pages active:                            500000.
Pages inactive:                          200000.
Pages speculative:                         1000.
Pages wired down:                        100000.
Pages purgeable:                           2000.
Pages purged:                           9000000.
File-backed pages:                       600000.
Anonymous pages:                         101000."""


@pytest.mark.parametrize(("statistics", "pages"), [(VM_STAT, 606_000), ("", 205_000)], ids=["vm_stat", "none"])
def test_the_file_cache_of_macos_counts_as_free(monkeypatch, statistics, pages):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(system, "_read", lambda path: "")
    monkeypatch.setattr(system, "_output", lambda command: statistics)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=205_000 * 16384))
    assert system.available_memory() == pages * 16384
