"""`qcandle.quantize`: one array in a block format, and its fused product."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import ArrayLike

from qcandle.base import forking, system
from qcandle.base.errors import QcandleError
from qcandle.jit import isa
from qcandle.kernels.backend import run_rows
from qcandle.kernels.cpu import CpuBackend
from qcandle.program.ops import Activations, Dense, Linear, Projection
from qcandle.program.program import Program
from qcandle.quant import formats
from qcandle.quant.quantizer import quantize_rows
from qcandle.quant.tensor import Tensor


def _floats(array: ArrayLike, name: str) -> np.ndarray:
    try:
        return np.asarray(array).astype(np.float32, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        raise QcandleError(f"{name} must be an array of real numbers.") from None


class QuantizedWeights:
    """An array in a GGUF tensor type. Blocks run along its last axis."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._lock = tensor, threading.Lock()
        self._backend: CpuBackend | None = None
        system.renew_lock_after_fork(self, threading.Lock)

    def __repr__(self) -> str:
        return f"QuantizedWeights({self._tensor.format.name}, shape={self.shape})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    @property
    def data(self) -> np.ndarray:
        """The blocks as a GGUF file holds them: read-only uint8 [..., bytes per row]."""
        return self._tensor.read(0, self._tensor.rows).reshape(*self.shape[:-1], -1)

    def dequantize(self) -> np.ndarray:
        return self._tensor.dequantize()

    def matmul(self, x: ArrayLike) -> np.ndarray:
        """`x @ weights.T` on the fused CPU kernel, which rounds `x` to int8 for the block formats."""
        inputs = _floats(x, "x")
        if len(self.shape) != 2 or inputs.shape[-1:] != self.shape[1:]:
            raise QcandleError(f"Cannot multiply shape {inputs.shape} by the transpose of shape {self.shape}.")
        with self._lock:
            if self._backend is None:
                with forking.postponed():
                    isa.current()  # imports LLVM
                out, source = map(Activations, self.shape)
                self._backend = CpuBackend(Program.of(Linear((out,), source, (Projection((Dense(self._tensor),)),))))
            (result,) = run_rows(self._backend, [inputs.reshape(-1, self.shape[1])])
        return result.reshape(*inputs.shape[:-1], self.shape[0])


def quantize(array: ArrayLike, quant: str) -> QuantizedWeights:
    """Quantizes to a tensor type such as "Q4_K", on all cores."""
    format, values = formats.writable(quant), _floats(array, "The array")
    if not values.ndim or not values.size:
        raise QcandleError(f"Cannot quantize an array of shape {values.shape}: it needs at least one row.")
    source = Tensor.from_floats(values)
    with ThreadPoolExecutor(system.default_threads()) as executor:
        data = np.concatenate(
            list(executor.map(lambda slab: quantize_rows(source.floats(*slab), format), source.slabs()))
        )
    data.flags.writeable = False
    return QuantizedWeights(Tensor.from_bytes(format, values.shape, data))
