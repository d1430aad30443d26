"""Blocks of state in a GPU's memory: an allocation each."""

from qcandle.kernels.backend import NO_BLOCK
from qcandle.kernels.gpu.device import Buffer, Gpu
from qcandle.program.state import Group, State, StateLayout


class Blocks:
    def __init__(self, device: Gpu, layout: StateLayout) -> None:
        self._device, self._layout, self.buffers = device, layout, {NO_BLOCK: Buffer(0, 0, None)}

    def address(self, block: int) -> int:
        return self.buffers[block].address

    def locate(self, state: State) -> int:
        """Its offset within a block."""
        return self._layout.offsets[state]

    def free_memory(self) -> int:
        return self._device.free_memory()

    def allocate(self, block: int, group: Group) -> None:
        self.buffers[block] = self._device.allocate(self._layout.block_bytes[group])

    def copy(self, source: int, target: int) -> None:
        self._device.copy(self.buffers[target], self.buffers[source])

    def free(self, block: int) -> None:
        del self.buffers[block]
