"""Blocks of state in main memory."""

import numpy as np

from qcandle.base import system
from qcandle.kernels.backend import NO_BLOCK
from qcandle.program.state import RECURRENT, Group, StateLayout

_ARENA = 8 << 20
"""Small blocks are cut from runs of this size, to sit in huge pages. A run is freed with the last of its blocks, so
each group has its own."""


class Blocks:
    def __init__(self, layout: StateLayout) -> None:
        self._sizes, self._arenas = layout.block_bytes, dict.fromkeys(layout.block_bytes, np.empty(0, np.uint8))
        self._memory = {NO_BLOCK: system.allocate(self._sizes.get(RECURRENT, 0))}  # never written, so never resident
        self.addresses = {NO_BLOCK: self._memory[NO_BLOCK].ctypes.data}

    def free_memory(self) -> int:
        return system.available_memory()

    def allocate(self, block: int, group: Group) -> None:
        size, arena = self._sizes[group], self._arenas[group]
        if len(arena) < size:
            try:
                arena = system.allocate(size * max(1, _ARENA // size))
            except OSError as error:
                raise MemoryError from error
        self._memory[block], self._arenas[group] = arena[:size], arena[size:]
        self.addresses[block] = arena.ctypes.data

    def copy(self, source: int, target: int) -> None:
        self._memory[target][:] = self._memory[source]

    def free(self, block: int) -> None:
        del self._memory[block], self.addresses[block]
