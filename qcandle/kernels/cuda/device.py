"""All that the CUDA backend asks of a GPU. `cupy_device.py` supplies it; the tests supply it on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from qcandle.base import report
from qcandle.base.errors import OutOfMemoryError
from qcandle.kernels.cuda.sources import Source


@dataclass(frozen=True)
class Buffer:
    """Device memory, which is freed with `owner`."""

    address: int
    size: int
    owner: Any


class GpuMemoryError(OutOfMemoryError):
    def __init__(self, needed: int, free: int) -> None:
        super().__init__(
            f"This needs {report.size(needed)} of GPU memory but only {report.size(free)} is free. "
            "Lower --gpu-layers or --context, use --kv-type q8_0, or use a smaller quantization."
        )


class Device(Protocol):
    """Work runs in the order in which it is given. Only `download` has to wait for it."""

    name: str  # "cuda:0"
    description: str  # the card, the driver and the libraries
    processors: int

    def free_memory(self) -> int: ...

    def allocate(self, size: int) -> Buffer:
        """Zeroed. Raises GpuMemoryError."""

    def upload(self, address: int, array: np.ndarray) -> None: ...

    def download(self, address: int, array: np.ndarray) -> None: ...

    def copy(self, target: Buffer, source: Buffer) -> None: ...

    def launcher(
        self, source: Source, kernel: str, grid: tuple[int, int, int], threads: int, arguments: bytes
    ) -> Callable[[], None]:
        """Compiles the source if need be, and returns a function that launches the kernel."""

    def multiply(self, half: bool, weights: int, inputs: int, sums: int, rows: int, tokens: int, columns: int) -> None:
        """float32 sums [tokens][rows] = inputs [tokens][columns] @ weights [columns][rows], in float16 or float32."""

    def record(self, launches: list[Callable[[], None]]) -> Callable[[], None]:
        """A function that replays the launches as one graph. They must not call `multiply`."""

    def release(self) -> None:
        """Returns freed buffers to the system."""
