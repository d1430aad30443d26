"""A program's memory on an NVIDIA GPU."""

from dataclasses import dataclass
from typing import Any

from qcandle.kernels.cuda.device import Device
from qcandle.kernels.cuda.sources import Source, pack_arguments
from qcandle.kernels.gpu.device import Launch
from qcandle.kernels.gpu.workspace import Workspace


@dataclass(frozen=True)
class Call:
    """A launch that can still be merged with others."""

    device: Device
    source: Source
    kernel: str
    grid: tuple[int, int, int]
    threads: int
    arguments: bytes

    def compiled(self) -> Launch:
        return self.device.launcher(self.source, self.kernel, self.grid, self.threads, self.arguments)

    def __call__(self) -> None:
        self.compiled()()


class CudaWorkspace(Workspace):
    sources = Source
    device: Device

    @property
    def paths(self) -> frozenset[str]:
        return self.device.paths

    def launcher(
        self, source: Source, kernel: str, grid: tuple[int, int, int], threads: int, arguments: dict[str, Any]
    ) -> Call:
        return Call(self.device, source, kernel, grid, threads, pack_arguments(source, kernel, arguments))
