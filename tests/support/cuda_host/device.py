"""The CUDA backend's device, on the host: its kernels are compiled by the C++ compiler, and numpy stands for cuBLAS.

In a process that has AddressSanitizer's library preloaded, kernels are compiled with it, and it guards every buffer.
"""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

from qcandle.base import cache
from qcandle.kernels.gpu.device import Buffer, GpuMemoryError

HERE = Path(__file__).parent
RUNTIME = "".join((HERE / name).read_text() for name in ("threads.cpp", "tensor_cores.cpp"))
_ONE_KERNEL = threading.Lock()  # all devices share the emulated threads
SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")


def compiler():
    return shutil.which("g++") or pytest.skip("g++ is not installed")


@functools.cache
def _library(text, *flags):
    def build():
        with tempfile.TemporaryDirectory() as folder:
            command = [compiler(), "-std=c++17", "-shared", "-fPIC", "-march=native", *flags, "-xc++", "-", "-o", "out"]
            subprocess.run(command, input=text.encode(), cwd=folder, check=True, env=os.environ | {"LD_PRELOAD": ""})
            return Path(folder, "out").read_bytes()

    with tempfile.NamedTemporaryFile() as file:
        file.write(cache.cached("host-kernels", cache.digest(text, *flags), build))
        file.flush()
        return ctypes.CDLL(file.name, ctypes.RTLD_GLOBAL if "-fcf-protection=none" in flags else ctypes.RTLD_LOCAL)


def _view(address, shape, kind):
    size = int(np.prod(shape)) * np.dtype(kind).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), kind).reshape(shape)


class HostDevice:
    description, processors = "the host", 16

    def __init__(self, memory=1 << 40, index=0, paths=()):
        self.name, self.paths, self.fetched = f"cuda:{index}", frozenset(paths), 0
        self.free, self.replays, self._recording, self.launched = memory, 0, False, []
        self._threads = _library(RUNTIME, "-O1", "-fcf-protection=none")

    def free_memory(self):
        return self.free

    def allocate(self, size):
        if size > self.free:
            raise GpuMemoryError(size, self.free)
        memory = np.zeros(size, np.uint8)
        self.free -= size
        weakref.finalize(memory, lambda: setattr(self, "free", self.free + size))
        return Buffer(memory.ctypes.data, size, memory)

    def upload(self, address, array):
        assert array.flags.c_contiguous
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, address, array):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def copy(self, target, source):
        ctypes.memmove(target.address, source.address, source.size)

    def synchronize(self):
        pass

    def link_from(self, source):
        def link(address, buffer):
            self.fetched += 1
            ctypes.memmove(address, buffer.address, buffer.size)

        return link

    def launcher(self, source, kernel, grid, threads, arguments):
        flags = ("-O1", "-fno-gnu-unique", "-fno-strict-aliasing", "-Wno-unknown-pragmas")
        checks = ("-fsanitize=address,alignment,bounds", "-fsanitize-undefined-trap-on-error") if SANITIZED else ()
        library = _library(source.text((HERE / "platform.h").read_text()), *flags, *checks)
        most, size = (ctypes.c_int.in_dll(library, f"{kernel}_{what}").value for what in ("threads", "size"))
        assert len(arguments) == size and 0 < threads <= most and threads % 32 == 0
        assert min(grid) > 0 and max(grid[1:]) < 65536

        def launch():
            with _ONE_KERNEL:
                self.launched.append(kernel)
                self._threads.launch(library[f"{kernel}_entry"], arguments, *grid, threads)

        return launch

    def multiply(self, half, weights, inputs, sums, rows, tokens, columns):
        assert not self._recording, "CuPy refuses cuBLAS calls while a graph is recorded"
        kind = np.float16 if half else np.float32
        left, right = _view(inputs, (tokens, columns), kind), _view(weights, (columns, rows), kind)
        _view(sums, (tokens, rows), np.float32)[:] = left.astype(np.float32) @ right.astype(np.float32)

    def record(self, launches):
        def replay():
            self.replays, self._recording = self.replays + 1, True
            for launch in launches:
                launch()
            self._recording = False

        return replay

    def release(self):
        pass
