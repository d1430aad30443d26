"""The tokens that a model has read, and the blocks that hold its state for them."""

import bisect
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from qcandle.program.state import PAGE, Group


@dataclass(eq=False)
class Block:
    """Made by the state store, to which it returns when nothing refers to it any more."""

    id: int
    size: int
    lost: bool = False  # its contents went with a stage that stopped


@dataclass(eq=False)
class FixedState:
    """Cross-attention's keys and values for one encoder input. Sequences share it, since it is never written again."""

    key: Hashable  # the input's
    length: int
    pages: list[Block]


def common_length(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def thinned(positions: Iterable[int], end: int, most: int) -> list[int]:
    """At most `most` checkpoints. Those go first that leave the smallest gap for their distance from the end."""
    kept = [0, *sorted(positions)[-8 * most :], end] if most else []
    while len(kept) - 2 > most:
        del kept[min(range(1, len(kept) - 1), key=lambda i: (kept[i + 1] - kept[i - 1]) / (end + 1 - kept[i - 1]))]
    return kept[1:-1]


@dataclass(eq=False)
class Sequence:
    """Paged state can be cut back to any length. Recurrent state only to one at which a copy of it was kept."""

    tokens: list[int] = field(default_factory=list)
    pages: dict[Group, list[Block | None]] = field(default_factory=dict)  # None for one that has left its window
    shared: int = 0  # another sequence may read this many of the first pages, so they are copied before a write
    recurrent: bool = False
    # Recurrent states, by the number of tokens before them.
    checkpoints: dict[int, Block] = field(default_factory=dict)  # never written again, so forks share them
    recent: dict[int, Block] = field(default_factory=dict)  # its own: the latest, and those for rolling back a draft
    fixed: FixedState | None = None
    draft: "DraftState | None" = None
    shifts: dict[int, int] = field(default_factory=dict)  # of M-RoPE's positions: see `embedded.coordinates`

    @property
    def source_key(self) -> Hashable:
        """Its tokens are a prefix only for a request that has the same."""
        return self.fixed and self.fixed.key

    def clear(self) -> None:
        """Gives up all its state."""
        self.truncate(0)
        self.fixed = self.draft = None

    def reusable(self, tokens: list[int]) -> int:
        """How many of the first of `tokens` this sequence can supply."""
        return self.keepable(common_length(self.tokens, tokens))

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens, or as many of them as it still holds the state for."""
        length = self.keepable(min(length, len(self.tokens)))
        del self.tokens[length:]
        for pages in self.pages.values():
            del pages[-(-length // PAGE) :]
        self.shared = min(self.shared, -(-length // PAGE))
        for states in (self.checkpoints, self.recent, self.shifts):
            for position in [position for position in states if position > length]:
                del states[position]
        if self.draft:
            self.draft.truncate(length)

    def fork(self, length: int) -> "Sequence":
        """A new sequence that shares this one's blocks, truncated to `length`."""
        length = self.keepable(min(length, len(self.tokens)))
        self.checkpoint(length)
        pages = {group: pages.copy() for group, pages in self.pages.items()}
        twin = Sequence(self.tokens.copy(), pages, 0, self.recurrent, self.checkpoints.copy(), fixed=self.fixed)
        twin.draft = self.draft and self.draft.fork()
        twin.shifts = self.shifts.copy()
        twin.truncate(length)
        twin.shared = -(-length // PAGE)
        self.shared = max(self.shared, twin.shared)
        return twin

    def checkpoint(self, length: int) -> None:
        """Keeps the recurrent state after `length` tokens, if it has it, from being written again."""
        if length in self.recent:
            self.checkpoints[length] = self.recent.pop(length)

    def drop_checkpoints(self) -> None:
        """Keeps only the state that it needs to go on."""
        self.draft = None
        self.checkpoints = {length: block for length, block in self.checkpoints.items() if length == len(self.tokens)}

    def blocks(self) -> set[Block]:
        pages = (page for pages in self.pages.values() for page in pages if page)
        others = (*(self.fixed.pages if self.fixed else ()), *(self.draft.sequence.blocks() if self.draft else ()))
        return {*pages, *self.checkpoints.values(), *self.recent.values(), *others}

    def keepable(self, length: int) -> int:
        """The longest prefix, of at most `length` tokens, from which it could go on."""
        if self.recurrent and length not in self.recent:
            length = max((kept for kept in (*self.checkpoints, *self.recent) if kept <= length), default=0)
        for group, pages in self.pages.items():
            oldest = max(0, min(length - 1, length + 1 - (group.window or length + 1)))
            if length and pages[oldest // PAGE] is None:
                return 0
        return length


@dataclass(eq=False)
class DraftState:
    """What a head for multi-token prediction keeps of a sequence. It may have skipped some of the positions."""

    sequence: Sequence = field(default_factory=Sequence)  # on the head's engine: the token after each of `positions`
    positions: list[int] = field(default_factory=list)  # those whose hidden states it has read
    unread: dict[int, np.ndarray] = field(default_factory=dict)  # later hidden states, by position

    def truncate(self, length: int) -> None:
        """Keeps what follows from the first `length` tokens alone, and so no draft tokens."""
        del self.positions[bisect.bisect_left(self.positions, length - 1) :]
        self.sequence.truncate(len(self.positions))
        self.unread = {position: row for position, row in self.unread.items() if position < length}

    def fork(self) -> "DraftState":
        return DraftState(self.sequence.fork(len(self.positions)), self.positions.copy(), self.unread.copy())
