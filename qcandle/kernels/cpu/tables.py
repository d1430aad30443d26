"""The data that tells the recorded steps what a batch holds."""

import array
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from qcandle.base import system
from qcandle.kernels.backend import Batch, Span
from qcandle.kernels.cpu.attention import ITEM_ROWS, WHOLE, Item
from qcandle.kernels.cpu.attention_tile import SEGMENT, TILE
from qcandle.program.ops import Rope
from qcandle.program.state import PAGE, Group

SHORT_SPAN = 24  # tokens, up to which a context may be split across threads
SPARE_PARTIALS = 1024  # tokens' results, for such contexts
STORED_RUN = 16  # positions per item that only appends: whole cache lines of i16 keys
NO_WINDOW = 1 << 30


def integers(*shape: int) -> np.ndarray:
    return system.allocate(8 * math.prod(shape)).view(np.int64).reshape(shape)


class Tables(Protocol):
    def fill(self, batch: Batch, addresses: Mapping[int, int], threads: int) -> int:
        """Describes a batch, given its blocks' addresses, and returns the number of items of work."""


class Table:
    """Rows of integers, and their count, where kernels can read them."""

    def __init__(self, capacity: int, width: int) -> None:
        self.rows, self.count, self._length = integers(capacity, width), integers(1), 0

    def __len__(self) -> int:
        return self._length

    def set(self, rows: list[tuple[int, ...]]) -> None:
        if rows:
            self.rows[: len(rows)] = rows
        if rows or self._length:
            self.count[0] = self._length = len(rows)


class Angles:
    """A rope's cosines and sines for each row of a batch. Decoding takes them from runs that are worked out ahead."""

    _RUN, _KEPT = 32, 16

    def __init__(self, max_tokens: int, rope: Rope, selected: int) -> None:
        self._rope, self._selected, run = rope, selected, self._RUN
        self.rows = system.allocate(8 * max_tokens * len(rope.frequencies)).view(np.float32).reshape(max_tokens, 2, -1)
        self._run = functools.lru_cache(self._KEPT)(lambda index: rope.table(np.arange(index * run, (index + 1) * run)))

    def fill(self, batch: Batch) -> None:
        rows = batch.output_rows if self._selected else range(len(batch.tokens))
        if len(rows) > self._KEPT or any(span.coordinates is not None for span in batch.spans):
            self.rows[: len(rows)] = self._rope.table(batch.rope_positions()[rows])
            return
        for index, row in enumerate(rows):
            run, place = divmod(batch.positions[row], self._RUN)
            self.rows[index] = self._run(run)[place]


class AttentionTables:
    """For all the layers of one group and one shape.

    Rows are split into items. A short span is split by segment first, since that reads no key twice. If a span's rows
    are split, its keys are appended in an earlier step, by the items in `stores`.
    """

    def __init__(
        self, max_tokens: int, group: Group, causal: bool, selected: bool, kv: int, members: int, lookahead: bool
    ) -> None:
        self._lookahead = lookahead
        self._group, self._causal, self._selected, self._kv, self._members = group, causal, selected, kv, members
        self.reach = min(group.window or NO_WINDOW, NO_WINDOW)
        self.items = Table((max_tokens + SPARE_PARTIALS) * members, len(Item._fields))
        self.stores, self.merges = Table(max_tokens, len(Item._fields)), Table(max_tokens, 4)
        self._page_lists: list[array.array] = []

    def fill(self, batch: Batch, addresses: Mapping[int, int], threads: int) -> int:
        batch = batch.selected() if self._selected else batch
        batch = batch.at_fixed_end() if self._group.fixed and not self._causal else batch
        items: list[tuple[int, ...]] = []
        stores, merges, members, partial, self._page_lists = items.copy(), items.copy(), self._members, 0, []
        spare = SPARE_PARTIALS * members if threads > 1 and len(batch.spans) * self._kv < 4 * threads else 0
        for span, token in batch.placed_spans():
            pages = array.array("q", map(addresses.__getitem__, span.pages[self._group]))
            pages += pages[-1:] * (SEGMENT // PAGE)
            self._page_lists.append(pages)
            start, end, origin = span.start, span.end, span.start - token
            head, horizon = (pages.buffer_info()[0], origin), 0 if self._causal else end - 1
            row, rows, (first, last) = token * members, (end - start) * members, self._segments(start, end - 1, horizon)
            blocks = self._blocks(span, row, horizon) if span.images else [(row, row + rows, horizon)]
            short = end - start <= SHORT_SPAN and len(blocks) == 1
            parts = last - first if short and partial + (last - first) * rows <= spare else 1
            if short:  # a task for each thread
                height = -(-rows // -(-threads // (self._kv * len(batch.spans) * parts)))
            else:  # several, since they differ in length
                height = max(TILE, len(batch.tokens) * members * self._kv // (4 * threads - 3))
            height = min(ITEM_ROWS, height if height < TILE else -(-height // TILE) * TILE)
            split = height < rows or len(blocks) > 1
            if split or (self._group.fixed and self._causal):  # the latter is only filled
                cuts = [start, *range(start // STORED_RUN * STORED_RUN + STORED_RUN, end, STORED_RUN), end]
                stores += [(*head, a - origin, b - origin, 0, 0, 0, 0, 0, WHOLE) for a, b in itertools.pairwise(cuts)]
            for block_start, block_stop, seen in blocks:
                for top in range(block_start, block_stop, height):
                    own = top, min(height, block_stop - top), seen
                    if parts == 1:
                        segments = self._segments(origin + top // members, origin + (top + own[1] - 1) // members, seen)
                        items.append((*head, token, token if split else end - origin, *own, *segments, WHOLE))
                        continue
                    for segment in range(first, last):
                        low, high = max(start, segment * SEGMENT), min(end, (segment + 1) * SEGMENT)
                        stored = (0, 0) if split else (low - origin, high - origin)
                        place = partial + (segment - first) * rows + top - row
                        items.append((*head, *stored, *own, segment, segment + 1, place))
            if parts > 1:
                merges += [(token + index, partial + index * members, parts, rows) for index in range(end - start)]
                partial += parts * rows
        for table, entries in ((self.items, items), (self.stores, stores), (self.merges, merges)):
            table.set(entries)
        return len(items)

    def _blocks(self, span: Span, row: int, horizon: int) -> list[tuple[int, int, int]]:
        """The span's rows, cut where an image starts or ends if its tokens see each other: (start, stop, horizon)."""
        edges = {span.start: horizon}
        for first, embeddings in span.images if self._lookahead else ():
            if (stop := first + len(embeddings)) > span.start:
                edges |= {max(first, span.start): stop - 1, stop: horizon}
        rows = [row + (position - span.start) * self._members for position in (*edges, span.end)]
        return list(zip(rows, rows[1:], edges.values(), strict=False))

    def _segments(self, first: int, last: int, horizon: int) -> tuple[int, int]:
        """The range that the tokens at these positions, and those between, see."""
        return max(0, first + 1 - self.reach) // SEGMENT, max(last, horizon) // SEGMENT + 1


class RecurrentTables:
    """An item is a span. `spans` is [span](first row, last row + 1); `states` is [token](read from, written to)."""

    def __init__(self, max_tokens: int) -> None:
        self.spans, self.states = integers(max_tokens, 2), integers(max_tokens, 2)

    def fill(self, batch: Batch, addresses: Mapping[int, int], threads: int) -> int:
        for index, (span, row) in enumerate(batch.placed_spans()):
            stop, states = row + len(span.tokens), [addresses[block] for block in span.states]
            self.spans[index] = row, stop
            self.states[row:stop, 0], self.states[row:stop, 1] = states[:-1], states[1:]
        return len(batch.spans)
