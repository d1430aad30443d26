"""The state store: the owner of every block id, of the prefix cache, and of the memory budget for both."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable

from qcandle.base import report
from qcandle.base.errors import OutOfMemoryError
from qcandle.kernels.backend import NO_BLOCK, BlockStorage
from qcandle.program.state import RECURRENT, Group, StateLayout
from qcandle.runtime.prefixes import PrefixCache
from qcandle.runtime.sequence import Block, Sequence

MOST_CHECKPOINTS = 32  # of one sequence
_CACHE_SHARE = 4  # idle sequences may hold one part in this many of the budget


class _Lease(weakref.ref):
    id: int
    group: Group


class StateStore:
    """The budget is what the blocks hold and what the device still has free, up to `limit`.

    A block that nothing refers to becomes a spare, which the next allocation reuses. `trim` frees the spares.
    """

    def __init__(self, storage: BlockStorage, layout: StateLayout) -> None:
        self.limit = 1 << 62
        self.held = 0  # bytes, with the spares
        self.prefixes, self._layout = PrefixCache(), layout
        self.dependents: list[Callable[[], bool]] = []  # each frees the spares of a store that our sequences also use
        self._storage: BlockStorage | None = storage
        self._ids = itertools.count(NO_BLOCK + 1)
        self._leases: dict[int, _Lease] = {}
        self._returned: deque[_Lease] = deque()  # any thread appends, whenever a block is collected
        self._spares: dict[Group, list[int]] = {group: [] for group in layout.block_bytes}
        self._room: int | None = None
        size = layout.block_bytes.get(RECURRENT)
        self.most_checkpoints = min(max(self.budget() // (2 * _CACHE_SHARE * size), 2), MOST_CHECKPOINTS) if size else 0

    def budget(self) -> int:
        return min(self.limit, self.held + self._storage.free_memory()) if self._storage else self.limit

    def check_fits(self, length: int, encoded: int = 0) -> None:
        """Refuses a sequence that would not fit even alone."""
        needed = self._layout.sequence_bytes(length, encoded=encoded)
        if needed > self.held and needed > (budget := self.budget()):
            raise _shortage(f"{length + encoded} tokens need {report.size(needed)} for their KV cache", budget)

    def begin_step(self) -> None:
        """Free memory is read once a step, since a new block takes none until the step writes it."""
        self._room = None

    def allocate(self, group: Group, copy: Block | None = None) -> Block:
        """Evicts cached prefixes if it must, and raises OutOfMemoryError if that is not enough."""
        size = self._layout.block_bytes[group]
        while not (self._collect()[group] or self._grow(group)):
            if not (self.trim() or self.prefixes.evict()):
                raise _shortage(f"The KV cache needs {report.size(self.held + size)}", self.budget())
        block = Block(self._spares[group].pop(), size)
        lease = self._leases[block.id] = _Lease(block, self._returned.append)
        lease.id, lease.group = block.id, group
        if copy and self._storage:
            self._storage.copy(copy.id, block.id)
        return block

    def keep(self, sequence: Sequence, most_sequences: int) -> None:
        """Puts a finished sequence in the prefix cache."""
        if self._storage:
            self.prefixes.keep(sequence, most_sequences, self.budget() // _CACHE_SHARE)

    def trim(self, states: int = 0) -> bool:
        """Frees the spares, but for so many recurrent `states`, and says whether there were any."""
        before, others = self.held, [trim() for trim in self.dependents]
        for group, spares in self._collect().items():
            while len(spares) > states * (group == RECURRENT) and self._storage:
                self._storage.free(spares.pop())
                self.held -= self._layout.block_bytes[group]
        self._room = None
        return self.held < before or any(others)

    def mark_lost(self) -> None:
        """For when the storage no longer has what any block held."""
        self.prefixes.clear()
        for block in (lease() for lease in self._leases.values()):
            if block:
                block.lost = True

    def close(self) -> None:
        self.prefixes.clear()
        self._storage = None

    def _collect(self) -> dict[Group, list[int]]:
        while self._returned:
            lease = self._returned.popleft()
            del self._leases[lease.id]
            self._spares[lease.group].append(lease.id)
        return self._spares

    def _grow(self, group: Group) -> bool:
        size, block = self._layout.block_bytes[group], next(self._ids)
        if self._room is None:
            self._room = self.budget() - self.held
        if size > self._room or not self._storage:
            return False
        try:
            self._storage.allocate(block, group)
        except (MemoryError, OutOfMemoryError):
            return False
        self._spares[group].append(block)
        self.held, self._room = self.held + size, self._room - size
        return True


def _shortage(need: str, budget: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{need} but only {report.size(budget)} of memory is free for it. "
        "Shorten the text, close other programs, or use --kv-type q8_0."
    )
