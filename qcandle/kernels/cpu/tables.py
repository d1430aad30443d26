"""The data that tells the recorded steps what a batch holds."""

import numpy as np

from qcandle.kernels.backend import PAGE, Batch
from qcandle.kernels.cpu.attention import SEGMENT, TILE, Item

ITEM_TOKENS = 4 * TILE
SPARE_PARTIALS = 512  # for contexts that are split across threads
NO_WINDOW = 1 << 30


class AttentionTables:
    """For all the layers with one window."""

    def __init__(self, window: int | None, max_tokens: int) -> None:
        self.window, self.reach = window, min(window or NO_WINDOW, NO_WINDOW)
        self.partials = max_tokens + SPARE_PARTIALS
        self.places, self.merges = np.zeros((max_tokens, 2), np.int64), np.zeros((max_tokens, 3), np.int64)
        self.items, self.item_count = np.zeros((self.partials, len(Item._fields)), np.int64), np.zeros(1, np.int64)
        self._addresses: list[np.ndarray] = []

    def fill(self, batch: Batch, enough_items: int) -> int:
        """Returns the number of items. Short spans are split by segment if there would be fewer than `enough_items`."""
        self._addresses, items, places, merges = [], [], [], []
        partial, spare = 0, SPARE_PARTIALS if len(batch.spans) < enough_items else 0
        for span, row in zip(batch.spans, batch.first_rows, strict=True):
            pages, end = (
                [page.address if page else 0 for page in span.pages[self.window]],
                span.start + len(span.tokens),
            )
            self._addresses.append(np.array(pages + pages[-1:] * (SEGMENT // PAGE), np.int64))
            places += [(pages[position // PAGE], position % PAGE) for position in range(span.start, end)]
            for start in range(span.start, end, ITEM_TOKENS):
                tokens = min(ITEM_TOKENS, end - start)
                first, last = max(0, start + 1 - self.reach) // SEGMENT, -(-(start + tokens) // SEGMENT)
                ranges, extra = [(first, last)], (last - first - 1) * tokens
                if len(span.tokens) <= ITEM_TOKENS and extra <= spare:
                    ranges, spare = [(segment, segment + 1) for segment in range(first, last)], spare - extra
                merges += [(partial + token, len(ranges), tokens) for token in range(tokens)]
                head = (self._addresses[-1].ctypes.data, row + start - span.start, tokens, start)
                items += [(*head, *segments, partial + index * tokens) for index, segments in enumerate(ranges)]
                partial += len(ranges) * tokens
        self.places[: len(places)], self.merges[: len(merges)], self.items[: len(items)] = places, merges, items
        self.item_count[0] = len(items)
        return len(items)
