"""All that the CUDA backend asks of a GPU. `cupy_device.py` supplies it; the tests supply it on the host."""

from collections.abc import Callable
from typing import Any, Protocol

from qcandle.kernels.cuda.sources import Source
from qcandle.kernels.gpu.device import Buffer, Gpu

Link = Callable[[int, Buffer], None]
"""Copies a whole buffer of one GPU to an address on another, and waits for that."""


class Device(Gpu, Protocol):
    """`record` makes a graph, which must not call `multiply`."""

    processors: int
    paths: frozenset[str]  # those of paths.py that may be used

    def synchronize(self) -> None: ...

    def link_from(self, source: Any) -> Link | None:
        """From another device of this kind. None if the library for it is not installed."""

    def launcher(
        self, source: Source, kernel: str, grid: tuple[int, int, int], threads: int, arguments: bytes
    ) -> Callable[[], None]:
        """Compiles the source if need be, and returns a function that launches the kernel."""

    def multiply(self, half: bool, weights: int, inputs: int, sums: int, rows: int, tokens: int, columns: int) -> None:
        """float32 sums [tokens][rows] = inputs [tokens][columns] @ weights [columns][rows], in float16 or float32."""
