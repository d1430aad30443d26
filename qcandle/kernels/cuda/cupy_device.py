"""A real GPU, through CuPy. Nothing else imports CuPy, but `nccl_link.py`."""

import ctypes
import os
import struct
import sys
import weakref
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from cupy.cuda import cublas, nvrtc, runtime

from qcandle.base import cache
from qcandle.base.errors import QcandleError
from qcandle.kernels.cuda.device import Link
from qcandle.kernels.cuda.sources import OPTIONS, Source
from qcandle.kernels.gpu.device import Buffer, GpuMemoryError

_NO_REDUCED_PRECISION_REDUCTION = 16  # a flag of cublasMath_t
_OVERLAP = ctypes.create_string_buffer(struct.pack("i4xi60x", 6, 1))  # CUlaunchAttribute: programmatic serialization


def compile_source(text: str, architecture: int) -> bytes:
    """Machine code, or for a card that is newer than NVRTC, PTX that the driver compiles."""
    known = [number for number in nvrtc.getSupportedArchs() if number <= architecture]
    if not known or architecture < 61:  # dp4a
        raise QcandleError(f"This GPU (sm_{architecture}) is too old for the installed CUDA libraries.")
    program = nvrtc.createProgram(text, "qcandle.cu", [], [])
    try:
        exact = architecture in known
        nvrtc.compileProgram(program, [*OPTIONS, f"-arch={'sm' if exact else 'compute'}_{max(known)}"])
        return nvrtc.getCUBIN(program) if exact else nvrtc.getPTX(program)
    except nvrtc.NVRTCError:
        raise QcandleError(f"NVRTC could not compile a kernel: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def _destroy_blas(handle: int, process: int) -> None:
    if os.getpid() == process:  # a forked child has no CUDA context
        cublas.destroy(handle)


class CupyDevice:
    paths = frozenset[str]()

    def __init__(self, index: int) -> None:
        if index >= (count := runtime.getDeviceCount()):
            raise QcandleError(f"there is no GPU {index}; this machine has {count}")
        self._index, self._process, properties = index, os.getpid(), runtime.getDeviceProperties(index)
        self.name, self.processors = f"cuda:{index}", properties["multiProcessorCount"]
        self._architecture = 10 * properties["major"] + properties["minor"]
        self.description = (
            f"{properties['name'].decode()}, sm_{self._architecture}, driver API {runtime.driverGetVersion()}, "
            f"NVRTC {'.'.join(map(str, nvrtc.getVersion()))}, CuPy {cupy.__version__}"
        )
        self._enter()
        self._stream, self._pool = cupy.cuda.Stream(non_blocking=True), cupy.cuda.MemoryPool()
        self._modules: dict[Source, Any] = {}
        self._blas = cublas.create()
        weakref.finalize(self, _destroy_blas, self._blas, self._process).atexit = False
        cublas.setMathMode(self._blas, _NO_REDUCED_PRECISION_REDUCTION)  # and no TF32
        self._one, self._zero = np.ones(1, np.float32), np.zeros(1, np.float32)
        # CuPy cannot launch with attributes, and letting a kernel start early needs one.
        self._launch = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuLaunchKernelEx
        self._overlaps = (
            self._architecture >= 90 and max(nvrtc.getSupportedArchs()) >= 90 and runtime.driverGetVersion() >= 12030
        )

    def _enter(self) -> None:
        """The current GPU is a setting of each thread."""
        if os.getpid() != self._process:
            raise QcandleError("A model on a GPU cannot be used after fork(). Load it in a spawned process.")
        runtime.setDevice(self._index)

    def free_memory(self) -> int:
        self._enter()
        return runtime.memGetInfo()[0] + self._pool.free_bytes()

    def allocate(self, size: int) -> Buffer:
        self._enter()
        try:
            with self._stream:
                memory = self._pool.malloc(size)
        except cupy.cuda.memory.OutOfMemoryError:
            raise GpuMemoryError(size, self.free_memory()) from None
        runtime.memsetAsync(memory.ptr, 0, size, self._stream.ptr)
        return Buffer(memory.ptr, size, memory)

    def upload(self, address: int, array: np.ndarray) -> None:
        self._enter()  # from pageable memory, the copy has read the array when it returns
        runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, self._stream.ptr)

    def download(self, address: int, array: np.ndarray) -> None:
        runtime.memcpyAsync(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost, self._stream.ptr)
        self._stream.synchronize()

    def copy(self, target: Buffer, source: Buffer) -> None:
        runtime.memcpyAsync(target.address, source.address, source.size, runtime.memcpyDeviceToDevice, self._stream.ptr)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def link_from(self, source: "CupyDevice") -> Link | None:
        try:
            from cupy.cuda import nccl
        except ImportError:
            return None
        if not nccl.available:
            return None
        from qcandle.kernels.cuda.nccl_link import NcclLink

        return NcclLink(source._index, self._index, self._stream)

    def launcher(
        self, source: Source, kernel: str, grid: tuple[int, int, int], threads: int, arguments: bytes
    ) -> Callable[[], None]:
        if source not in self._modules:
            text, module = source.text(), cupy.cuda.Module()
            module.load(
                cache.cached(
                    "kernels", cache.digest(text, self.description), lambda: compile_source(text, self._architecture)
                )
            )
            self._modules[source] = module
        function = ctypes.c_void_p(self._modules[source].get_function(kernel).ptr)
        config = struct.pack(
            "7IPPI4x", *grid, threads, 1, 1, 0, self._stream.ptr, ctypes.addressof(_OVERLAP), self._overlaps
        )
        parameters = (ctypes.c_char_p * 1)(arguments)

        def launch() -> None:
            if status := self._launch(config, function, parameters, None):
                raise QcandleError(f"CUDA error {status} while launching {kernel}. Use --device cpu.")

        return launch

    def multiply(self, half: bool, weights: int, inputs: int, sums: int, rows: int, tokens: int, columns: int) -> None:
        kind = runtime.CUDA_R_16F if half else runtime.CUDA_R_32F
        with self._stream:
            cublas.gemmEx(
                self._blas, cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_N, rows, tokens, columns,
                self._one.ctypes.data, weights, kind, rows, inputs, kind, columns,
                self._zero.ctypes.data, sums, runtime.CUDA_R_32F, rows,
                cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT,
            )  # fmt: skip

    def record(self, launches: list[Callable[[], None]]) -> Callable[[], None]:
        self._stream.begin_capture()
        try:
            for launch in launches:
                launch()
        finally:
            graph = self._stream.end_capture()
        return lambda: graph.launch(self._stream)

    def release(self) -> None:
        self._enter()
        self._pool.free_all_blocks()
