"""Puts kernels' buffers against a page that cannot be touched, since kernels check no bounds.

    | guard | 0xFF ... | buffer | guard |

Reading or writing past the end is a segmentation fault. The bytes before the start read as NaN, or as -1, and
must be unchanged when the buffer is freed.
"""

import contextlib
import ctypes
import mmap
import sys
import weakref

import numpy as np
import pytest

from qcandle.base import system
from qcandle.jit.compiler import Compiled
from qcandle.kernels.cpu import blocks

GUARDED_FOLDERS = {"kernels", "quant", "calibration", "compatibility"}
GUARD = 1 << 20
"""Wide enough for an index that is several rows out."""

_FILLER = b"\xff"
_PROT_NONE = 0
_mappings = weakref.WeakSet()


def _forbid(address):
    if ctypes.CDLL(None, use_errno=True).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(GUARD), _PROT_NONE):
        raise OSError(ctypes.get_errno(), "mprotect failed")


def _is_guarded(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, memoryview) and isinstance(array.obj, mmap.mmap) and array.obj in _mappings


def _with_guarded_copies(call, allocate):
    """A kernel that is called directly gets a copy of each contiguous array that is not guarded already."""

    def call_with_copies(kernel, *direct, **keywords):
        copies = []

        def place(argument):
            if not isinstance(argument, np.ndarray) or not argument.flags.c_contiguous or _is_guarded(argument):
                return argument
            original, copy = argument.reshape(-1).view(np.uint8), allocate(argument.nbytes)
            copy[:] = original
            copies.append((original, copy))
            return copy

        call(kernel, *map(place, direct), **{name: place(argument) for name, argument in keywords.items()})
        for original, copy in copies:
            if not np.array_equal(original, copy):  # inputs may be read-only
                original[:] = copy

    return call_with_copies


@contextlib.contextmanager
def guarded():
    """Guards what `system.allocate` returns, and the arrays that are passed to a kernel in a direct call."""
    checks, underrun = [], []

    def check(memory, start, size):
        if memory[GUARD:start].strip(_FILLER):
            underrun.append(size)

    def allocate(size):
        slack = -size % mmap.PAGESIZE
        start, stop = GUARD + slack, GUARD + slack + size
        memory = mmap.mmap(-1, stop + GUARD, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        _mappings.add(memory)
        memory[GUARD:start] = _FILLER * slack
        address = np.frombuffer(memory, np.uint8).ctypes.data
        _forbid(address)
        _forbid(address + stop)
        buffer = np.frombuffer(memory, np.uint8, size, start)
        checks.append(weakref.finalize(buffer, check, memory, start, size))
        return buffer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(system, "allocate", allocate)
        patch.setattr(Compiled, "__call__", _with_guarded_copies(Compiled.__call__, allocate))
        patch.setattr(blocks, "_ARENA", 0)  # each page of the KV cache gets guards of its own
        yield
    for pending in checks:
        pending()
    assert not underrun, f"something wrote before the start of buffers of these sizes: {underrun}"


@pytest.fixture(autouse=True, scope="module")
def guard_pages(request):
    wanted = request.path.parent.name in GUARDED_FOLDERS and sys.platform != "win32"
    with guarded() if wanted else contextlib.nullcontext():
        yield
