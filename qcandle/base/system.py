"""Everything that differs between Linux, macOS and Windows."""

import contextlib
import ctypes
import gc
import math
import mmap
import os
import platform
import re
import subprocess
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

HUGE_PAGE = 2 << 20
_lock_owners: "weakref.WeakKeyDictionary[Any, Callable[[], object]]" = weakref.WeakKeyDictionary()


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _kilobyte_field(path: str, name: str) -> int:
    """In bytes; 0 if it is absent."""
    return sum(int(line.split()[1]) << 10 for line in _read(path).splitlines() if line.startswith(f"{name}:"))


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    return _output("/usr/sbin/sysctl", "-n", name)


def _cgroup_values(name: str, controller: str = "") -> list[str]:
    """A setting for this process's control group and each of its ancestors. Version 1's belong to a controller."""
    root, entries = Path("/sys/fs/cgroup", controller), _read("/proc/self/cgroup").splitlines()
    own = next((line.partition(":/")[2] for line in entries if line.split(":")[1] == controller), "")
    return [value for group in (Path(own), *Path(own).parents) if (value := _read(root / group / name))]


def cpu_name() -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    names = (line.partition(":")[2].strip() for line in _read("/proc/cpuinfo").splitlines() if "model name" in line)
    return next(names, platform.processor() or platform.machine())


def extra_arm_features() -> set[str]:
    """The dot products, which LLVM does not list on every system that has them. Only an Arm process may ask."""
    matrices = False
    if sys.platform == "win32":
        present = ctypes.windll.kernel32.IsProcessorFeaturePresent(43)  # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
    elif sys.platform == "linux":
        present = ctypes.CDLL(None).getauxval(16) >> 20 & 1  # AT_HWCAP, HWCAP_ASIMDDP
        matrices = ctypes.CDLL(None).getauxval(26) >> 13 & 1  # AT_HWCAP2, HWCAP2_I8MM
    else:
        present = sys.platform == "darwin"
    return {name for name, has in (("dotprod", present), ("i8mm", matrices)) if has}


def request_amx() -> bool:
    """Linux lets a process use the tile registers only once it has asked. Only an x86 process may ask."""
    return sys.platform != "linux" or not ctypes.CDLL(None).syscall(158, 0x1023, 18)  # arch_prctl(ARCH_REQ_XCOMP_PERM)


def default_threads() -> int:
    """Physical cores that this process may use, within its cgroup's quota."""
    if sys.platform != "linux":
        import psutil

        fast = _sysctl("hw.perflevel0.physicalcpu") if sys.platform == "darwin" else ""
        return int(fast or psutil.cpu_count(logical=False) or 1)
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    limits = [len({_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})]
    version_1 = f"{_read('/sys/fs/cgroup/cpu/cpu.cfs_quota_us')} {_read('/sys/fs/cgroup/cpu/cpu.cfs_period_us')}"
    for setting in (*_cgroup_values("cpu.max"), version_1):
        quota, _, period = setting.partition(" ")
        if quota.isdigit():
            limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def available_memory() -> int:
    """Bytes that this process can take without swapping or passing its cgroup's limit or that of `ulimit -d`."""
    free = _kilobyte_field("/proc/meminfo", "MemAvailable")
    if not free:
        import psutil

        return max(psutil.virtual_memory().available, _macos_reclaimable() if sys.platform == "darwin" else 0)
    limits = (*_cgroup_values("memory.max"), *_cgroup_values("memory.limit_in_bytes", "memory"))
    used, reserved = (_kilobyte_field("/proc/self/status", name) for name in ("RssAnon", "VmData"))
    room = [int(limit) - used for limit in limits if limit.isdigit()]
    room += [int(limit) - reserved for limit in re.findall(r"Max data size +(\d+)", _read("/proc/self/limits"))]
    return max(0, min([free, *room]))


def _macos_reclaimable() -> int:
    """Free memory and the whole file cache, as Activity Monitor counts them. psutil leaves out active file pages."""
    statistics = _output("/usr/bin/vm_stat")
    page = re.search(r"page size of (\d+)", statistics)
    counts = re.findall(r"^(?:Pages free|Pages purgeable|File-backed pages): +(\d+)", statistics, re.MULTILINE)
    return int(page[1]) * sum(map(int, counts)) if page else 0


def allocate(size: int) -> np.ndarray:
    """Zeroed, page-aligned bytes that become resident only when touched."""
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8)[:size]
    huge = size >= HUGE_PAGE and sys.platform == "linux"
    memory = mmap.mmap(-1, max(size, 1) + huge * HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    array = np.frombuffer(memory, np.uint8)
    start = -array.ctypes.data % HUGE_PAGE if huge else 0
    if huge:
        prefer_huge_pages(memory, start, size - size % HUGE_PAGE)
    return array[start : start + size]


def release_free_memory() -> None:
    """Collects garbage, and has glibc return the free parts of its heaps, which it would keep."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def prefer_huge_pages(mapping: mmap.mmap, *extent: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel without transparent huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE, *extent)


def map_file(path: Path, huge_pages: bool) -> np.ndarray:
    """Its bytes, read-only."""
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if huge_pages:
        prefer_huge_pages(mapping)
    return np.frombuffer(mapping, np.uint8)


def reserve_file(file: BinaryIO, size: int) -> None:
    """Where the system can, a full disk is then an error here, and not a signal when a mapped page is written."""
    if sys.platform == "linux":
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        file.truncate(size)


def release_mapped(mapping: mmap.mmap, start: int, stop: int) -> None:
    """Drops a range of a shared file mapping from this process's memory. It can still be read again."""
    if sys.platform != "win32" and stop > start:
        start -= start % mmap.PAGESIZE
        mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


def in_use(path: Path) -> bool:
    """Whether an open handle or a mapping keeps the file from being replaced or removed, as only Windows allows."""
    if sys.platform == "win32":
        try:
            path.rename(path)
        except OSError as error:
            return error.winerror == 32  # ERROR_SHARING_VIOLATION
    return False


def yield_function() -> int:
    """The address of the C function that hands the processor to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def advise_function() -> int:
    """The address of `madvise`; 0 on Windows, which has none."""
    return 0 if sys.platform == "win32" else ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0


def renew_lock_after_fork(owner: object, make: Callable[[], object]) -> None:
    """In a forked child `owner._lock` becomes `make()`, since the thread that held it does not exist there."""
    _lock_owners[owner] = make


def _renew_locks() -> None:
    for owner, make in _lock_owners.items():
        owner._lock = make()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_locks)
