"""What ops remember about a sequence, and how much memory that takes. Nothing else computes a state's size."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

PAGE = 64
"""Positions in one page of the KV cache."""

ROLLBACK = PAGE
"""Sliding-window layers keep this many positions beyond their window, so a short rollback costs nothing."""

STRIPE = 32
"""Kernels take the rows of a recurrent state this many values at a time, so the rows are padded."""

KVType = Literal["f16", "q8_0"]
KV_TYPES: tuple[KVType, ...] = ("f16", "q8_0")
Storage = Literal[KVType, "i16"]


class Group(NamedTuple):
    """The states that are stored together in one block: those of all the layers of one kind."""

    paged: bool  # a block for every `PAGE` positions; otherwise a block is the whole state after some token
    window: int | None = None  # pages that fall out of it are freed
    fixed: bool = False  # its positions are the encoder's, and it is written once


RECURRENT = Group(paged=False)
FIXED = Group(paged=True, fixed=True)


@dataclass(frozen=True, eq=False)
class KVCache:
    """Paged state: a key and a value for each position and head. Several layers may read one."""

    heads: int
    key_size: int
    value_size: int
    window: int | None = None  # a token sees this many positions, its own included
    latent: bool = False  # a value is the end of its key, and is not stored again
    fixed: bool = False  # cross-attention's: `Program.fill` computes it from the encoder's output

    @property
    def stored_sizes(self) -> tuple[int, ...]:
        return (self.key_size,) if self.latent else (self.key_size, self.value_size)

    @property
    def group(self) -> Group:
        return Group(paged=True, window=self.window, fixed=self.fixed)


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """A fixed number of float32 values for each sequence, which start as zeros. It cannot be cut back."""

    values: int
    group = RECURRENT


State = KVCache | RecurrentState


def whole_stripes(values: int) -> int:
    return -(-values // STRIPE) * STRIPE


def head_page_bytes(size: int, storage: Storage, padding: int) -> int:
    """One head's keys, or values, in one page. q8_0 has a 16-bit scale for every 32 values, and i16 one for all."""
    padded = -(-size // padding) * padding
    return PAGE * {"f16": 2 * padded, "i16": 2 * padded + 2, "q8_0": padded + 2 * -(-padded // 32)}[storage]


class StateLayout:
    """Where each state lies in the blocks of its group. A backend pads each head to a multiple of `padding`.

    With `words`, it holds the 16 bits of f16 as scaled integers, unless a cache is latent.
    """

    def __init__(
        self, states: Iterable[State], kv_type: KVType = "f16", padding: int = 16, words: bool = False
    ) -> None:
        self.kv_type, self._words = kv_type, words
        self.offsets: dict[State, int] = {}
        self.sizes: dict[State, int] = {}
        self.block_bytes: dict[Group, int] = {}
        for state in states:
            if isinstance(state, KVCache):
                sizes = (head_page_bytes(size, self.storage(state), padding) for size in state.stored_sizes)
                self.sizes[state] = state.heads * sum(sizes)
            else:
                self.sizes[state] = -(-4 * state.values // 64) * 64
            self.offsets[state] = self.block_bytes.get(state.group, 0)
            self.block_bytes[state.group] = self.offsets[state] + self.sizes[state]

    def storage(self, cache: KVCache) -> Storage:
        return "i16" if self._words and self.kv_type == "f16" and not cache.latent else self.kv_type

    def sequence_bytes(self, length: int, step: int = 0, encoded: int | None = None) -> int:
        """The most that a sequence of `length` tokens holds, if it is fed up to `step` at a time.

        An encoder's input has `encoded` positions: by default as many.
        """
        total = 0
        for group, size in self.block_bytes.items():
            held = min(length, group.window + ROLLBACK + PAGE + step) if group.window else length
            held = encoded if group.fixed and encoded is not None else held
            total += size * (-(-held // PAGE) if group.paged else 1)
        return total

    def read_bytes(self, state: State, depth: float) -> float:
        """What a token reads of one state, with `depth` tokens before it."""
        if isinstance(state, RecurrentState):
            return self.sizes[state]
        return min(depth, state.window or depth) * self.sizes[state] / PAGE
