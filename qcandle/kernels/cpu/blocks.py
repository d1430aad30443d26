"""Blocks of state in main memory, and the arenas that they are cut from."""

import numpy as np

from qcandle.base import system
from qcandle.kernels.backend import NO_BLOCK
from qcandle.program.state import RECURRENT, Group, StateLayout

_ARENA = 8 << 20


class Arena:
    """Cuts small arrays from long runs, so that they lie side by side in huge pages. A run is freed with its last."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def take(self, size: int) -> np.ndarray:
        if len(self._rest) < size:
            self._rest = system.allocate(size * max(1, _ARENA // size))
        taken, self._rest = self._rest[:size], self._rest[-(-size // 64) * 64 :]
        return taken


class Blocks:
    def __init__(self, layout: StateLayout) -> None:
        self._sizes, self._arenas = layout.block_bytes, {group: Arena() for group in layout.block_bytes}
        self._memory = {NO_BLOCK: system.allocate(self._sizes.get(RECURRENT, 0))}  # never written, so never resident
        self.addresses = {NO_BLOCK: self._memory[NO_BLOCK].ctypes.data}

    def free_memory(self) -> int:
        return system.available_memory()

    def allocate(self, block: int, group: Group) -> None:
        try:
            self._memory[block] = self._arenas[group].take(self._sizes[group])
        except OSError as error:
            raise MemoryError from error
        self.addresses[block] = self._memory[block].ctypes.data

    def copy(self, source: int, target: int) -> None:
        self._memory[target][:] = self._memory[source]

    def free(self, block: int) -> None:
        del self._memory[block], self.addresses[block]
