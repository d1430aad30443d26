"""One program on several backends, each with a run of its layers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from qcandle.kernels.backend import Backend, Batch, BlockStorage
from qcandle.program.program import Program
from qcandle.program.state import Group, StateLayout

_TYPICAL_LENGTH = 4096


class Part(Protocol):
    layout: StateLayout

    @property
    def blocks(self) -> BlockStorage: ...


class SplitBlocks:
    """A block has one id, and a part on each backend that has layers of its group."""

    def __init__(self, parts: Sequence[Part], layout: StateLayout) -> None:
        self._parts, self._layout = [part for part in parts if part.layout.block_bytes], layout
        self._holders: dict[int, list[BlockStorage]] = {}

    def free_memory(self) -> int:
        """Until the first of the devices is full."""
        whole = self._layout.sequence_bytes(_TYPICAL_LENGTH)
        shares = ((part.blocks.free_memory(), part.layout.sequence_bytes(_TYPICAL_LENGTH)) for part in self._parts)
        return min(free * whole // own for free, own in shares)

    def allocate(self, block: int, group: Group) -> None:
        holders = self._holders[block] = []
        try:
            for part in (part for part in self._parts if group in part.layout.block_bytes):
                part.blocks.allocate(block, group)
                holders.append(part.blocks)
        except BaseException:
            self.free(block)
            raise

    def copy(self, source: int, target: int) -> None:
        for holder in self._holders[target]:
            holder.copy(source, target)

    def free(self, block: int) -> None:
        for holder in self._holders.pop(block):
            holder.free(block)


def device_name(names: Iterable[str]) -> str:
    """Of several backends together, each of which may be on several devices."""
    return "+".join(dict.fromkeys(device for name in names for device in name.split("+")))


class SplitBackend:
    def __init__(self, program: Program, parts: list[Backend]) -> None:
        self.program, self.layout = program, StateLayout(program.states, parts[0].layout.kv_type)
        self._parts, self.blocks = parts, SplitBlocks(parts, self.layout)
        self.device = device_name(part.device for part in parts)
        self.fillers = [filler for part in parts for filler in part.fillers]
        self.max_tokens = min(part.max_tokens for part in parts)

    def run(self, batch: Batch) -> Mapping[str, np.ndarray]:
        values = batch.inputs
        for part in self._parts:
            values = part.run(Batch(batch.spans, values))
        return values

    def close(self) -> None:
        for part in self._parts:
            part.close()
        del self.program
