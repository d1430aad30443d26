"""A program's memory on an NVIDIA GPU."""

from typing import Any

from qcandle.kernels.cuda.device import Device
from qcandle.kernels.cuda.sources import Source, pack_arguments
from qcandle.kernels.gpu.device import Launch
from qcandle.kernels.gpu.workspace import Workspace


class CudaWorkspace(Workspace):
    sources = Source
    device: Device

    def launcher(
        self, source: Source, kernel: str, grid: tuple[int, int, int], threads: int, arguments: dict[str, Any]
    ) -> Launch:
        return self.device.launcher(source, kernel, grid, threads, pack_arguments(source, kernel, arguments))
