"""Blocks of state, in buffers that a kernel can bind.

A kernel cannot follow a pointer to a block, so a block is a slot. Each layer has a pool with its part of every slot.
"""

import contextlib
import heapq
from collections.abc import Callable
from typing import TYPE_CHECKING

from qcandle.base.errors import OutOfMemoryError, QcandleError
from qcandle.kernels.backend import NO_BLOCK
from qcandle.kernels.gpu.device import Buffer
from qcandle.program.state import Group, State, StateLayout

if TYPE_CHECKING:
    from qcandle.kernels.webgpu.device import Device

_OTHER_BINDINGS = 3  # of a kernel with state: the table, and activations


class Pool:
    """One state's slots, in segments that are as large as a binding may be."""

    def __init__(self, device: "Device", size: int) -> None:
        self._device, self.size, self.segment_slots = device, size, max(device.largest_buffer // size, 1)
        self.most_slots = self.segment_slots * (device.most_bindings - _OTHER_BINDINGS)
        self.segments: list[Buffer] = []

    def address(self, slot: int) -> int:
        segment, within = divmod(slot, self.segment_slots)
        return self.segments[segment].address + within * self.size

    def resize(self, slots: int) -> None:
        sizes = [self.size * min(self.segment_slots, slots - first) for first in range(0, slots, self.segment_slots)]
        del self.segments[len(sizes) :]
        for index, size in enumerate(sizes):
            if index == len(self.segments):
                self.segments.append(self._device.allocate(size))
            elif size != (old := self.segments[index]).size:
                new = self._device.allocate(size)
                self._device.copy_ranges([(new.address, old.address, min(size, old.size))])
                self.segments[index] = new
                self._device.release()  # so that only one layer is ever held twice


class _Slots:
    """Those of one group. The lowest free one is taken first, so that the pools can shrink."""

    def __init__(self, pools: list[Pool]) -> None:
        self.pools, self.most = pools, min(pool.most_slots for pool in pools)
        self.count, self.free, self.used = 0, list[int](), set[int]()

    def resize(self, count: int) -> None:
        """If it fails, every pool still holds every slot that is used."""
        self._keep(min(count, self.count))
        for pool in self.pools:
            pool.resize(count)
        self._keep(count)

    def _keep(self, count: int) -> None:
        self.count, self.free = count, [slot for slot in range(count) if slot not in self.used]


class Blocks:
    def __init__(self, device: "Device", layout: StateLayout) -> None:
        self._device, self._sizes = device, layout.block_bytes
        self._pools = {state: Pool(device, size) for state, size in layout.sizes.items()}
        self._groups = {
            group: _Slots([pool for state, pool in self._pools.items() if state.group == group])
            for group in self._sizes
        }
        self._slots: dict[int, tuple[_Slots, int]] = {}
        self.on_resize: list[Callable[[], None]] = []

    def address(self, block: int) -> int:
        """Its slot, counted from 1."""
        return 0 if block == NO_BLOCK else self._slots[block][1] + 1

    def locate(self, state: State) -> Pool:
        return self._pools[state]

    def free_memory(self) -> int:
        groups = [(slots, self._sizes[group]) for group, slots in self._groups.items()]
        bindable = sum((slots.most - len(slots.used)) * size for slots, size in groups)
        free = self._device.free_memory() + sum(len(slots.free) * size for slots, size in groups)
        return min(free, bindable) if groups else free

    def allocate(self, block: int, group: Group) -> None:
        slots = self._groups[group]
        if not slots.free:
            if slots.count == slots.most:
                raise MemoryError
            more = max(min(slots.count, self._device.free_memory() // (2 * self._sizes[group])), 1)
            try:
                self._resize(slots, min(slots.count + more, slots.most))
            except OutOfMemoryError:
                self._resize(slots, slots.count + 1)
        slots.used.add(slot := heapq.heappop(slots.free))
        self._slots[block] = slots, slot

    def copy(self, source: int, target: int) -> None:
        (slots, old), (_, new) = self._slots[source], self._slots[target]
        self._device.copy_ranges([(pool.address(new), pool.address(old), pool.size) for pool in slots.pools])

    def free(self, block: int) -> None:
        slots, slot = self._slots.pop(block)
        slots.used.remove(slot)
        heapq.heappush(slots.free, slot)
        if (needed := 1 + max(slots.used, default=0)) <= slots.count // 4:
            with contextlib.suppress(QcandleError):  # a full or lost device keeps the larger pools
                self._resize(slots, 2 * needed)

    def _resize(self, slots: _Slots, count: int) -> None:
        for listener in self.on_resize:
            listener()
        slots.resize(count)
