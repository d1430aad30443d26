"""What every GPU backend asks of its device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from qcandle.base import report
from qcandle.base.errors import OutOfMemoryError

Launch = Callable[[], None]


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
            "Lower --gpu-layers or --context, or use --cpu-experts, --kv-type q8_0 or a smaller quantization."
        )


class Gpu(Protocol):
    """Work runs in the order in which it is given. Only `download` has to wait for it."""

    name: str  # "cuda:0"
    description: str  # the card, the driver and the libraries

    def free_memory(self) -> int: ...

    def allocate(self, size: int) -> Buffer:
        """Zeroed. Raises GpuMemoryError."""

    def upload(self, address: int, array: np.ndarray) -> None: ...

    def download(self, address: int, array: np.ndarray) -> None: ...

    def copy(self, target: Buffer, source: Buffer) -> None: ...

    def record(self, launches: list[Launch]) -> Launch:
        """A function that replays the launches as one submission."""

    def release(self) -> None:
        """Returns freed buffers to the system."""
