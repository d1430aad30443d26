"""The data that tells the recorded steps what a batch holds."""

import math
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from qcandle.base import system
from qcandle.kernels.backend import Batch
from qcandle.kernels.cpu.attention import SEGMENT, TILE, Item
from qcandle.program.state import PAGE, Group

ITEM_TOKENS = 4 * TILE
SPARE_PARTIALS = 512  # for contexts that are split across threads
NO_WINDOW = 1 << 30


def integers(*shape: int) -> np.ndarray:
    return system.allocate(8 * math.prod(shape)).view(np.int64).reshape(shape)


class Tables(Protocol):
    def fill(self, batch: Batch, addresses: Mapping[int, int], enough_items: int) -> int:
        """Describes a batch, given its blocks' addresses, and returns the number of items of work."""


class AttentionTables:
    """For all the layers of one group. Short spans are split by segment if there would be too few items."""

    def __init__(self, max_tokens: int, group: Group, causal: bool, selected: bool) -> None:
        self._selected = selected
        self._group, self._causal, self.reach = group, causal, min(group.window or NO_WINDOW, NO_WINDOW)
        self.partials = max_tokens + SPARE_PARTIALS
        self.places, self.merges = integers(max_tokens, 2), integers(max_tokens, 3)
        self.items, self.item_count = integers(self.partials, len(Item._fields)), integers(1)
        self._page_lists: list[np.ndarray] = []

    def fill(self, batch: Batch, addresses: Mapping[int, int], enough_items: int) -> int:
        batch = batch.selected() if self._selected else batch
        batch = batch.at_fixed_end() if self._group.fixed and not self._causal else batch
        if not batch.spans:
            return 0
        self._page_lists, items, places, merges = [], [], [], []
        partial, spare = 0, SPARE_PARTIALS if len(batch.spans) < enough_items else 0
        for span, row in batch.placed_spans():
            pages, end = [addresses[block] for block in span.pages[self._group]], span.end
            horizon = 0 if self._causal else end - 1
            self._page_lists.append(np.array(pages + pages[-1:] * (SEGMENT // PAGE), np.int64))
            places += [(pages[max(position, 0) // PAGE], position % PAGE) for position in range(span.start, end)]
            for start in range(span.start, end, ITEM_TOKENS):
                tokens = min(ITEM_TOKENS, end - start)
                first, last = max(0, start + 1 - self.reach) // SEGMENT, max(start + tokens - 1, horizon) // SEGMENT + 1
                ranges, extra = [(first, last)], (last - first - 1) * tokens
                if len(span.tokens) <= ITEM_TOKENS and extra <= spare:
                    ranges, spare = [(segment, segment + 1) for segment in range(first, last)], spare - extra
                merges += [(partial + token, len(ranges), tokens) for token in range(tokens)]
                head = (self._page_lists[-1].ctypes.data, row + start - span.start, tokens, start, horizon)
                items += [(*head, *segments, partial + index * tokens) for index, segments in enumerate(ranges)]
                partial += len(ranges) * tokens
        self.places[: len(places)], self.merges[: len(merges)], self.items[: len(items)] = places, merges, items
        self.item_count[0] = len(items)
        return len(items)


class RecurrentTables:
    """An item is a span. `spans` is [span](first row, last row + 1); `states` is [token](read from, written to)."""

    def __init__(self, max_tokens: int) -> None:
        self.spans, self.states = integers(max_tokens, 2), integers(max_tokens, 2)

    def fill(self, batch: Batch, addresses: Mapping[int, int], enough_items: int) -> int:
        for index, (span, row) in enumerate(batch.placed_spans()):
            stop, states = row + len(span.tokens), [addresses[block] for block in span.states]
            self.spans[index] = row, stop
            self.states[row:stop, 0], self.states[row:stop, 1] = states[:-1], states[1:]
        return len(batch.spans)
