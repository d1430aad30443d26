"""Blocks of state in a GPU's memory."""

from qcandle.kernels.backend import NO_BLOCK
from qcandle.kernels.cuda.device import Buffer, Device
from qcandle.program.state import Group, StateLayout


class Blocks:
    def __init__(self, device: Device, layout: StateLayout) -> None:
        self._device, self._sizes, self.buffers = device, layout.block_bytes, {NO_BLOCK: Buffer(0, 0, None)}

    def free_memory(self) -> int:
        return self._device.free_memory()

    def allocate(self, block: int, group: Group) -> None:
        self.buffers[block] = self._device.allocate(self._sizes[group])

    def copy(self, source: int, target: int) -> None:
        self._device.copy(self.buffers[target], self.buffers[source])

    def free(self, block: int) -> None:
        del self.buffers[block]
