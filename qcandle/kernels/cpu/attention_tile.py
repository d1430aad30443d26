"""The arithmetic of attention: up to 6 query rows against one segment of 256 positions.

    scratch    scores [6 rows][256 positions], the values' scales [256 positions], then a partial result for each row

The rows share each key and value that is loaded, so a prompt is bound by multiplying and decoding by the memory that
the cache takes. A masked position adds an exact zero, so a row's bits do not depend on the tile that it is in.
"""

import functools
import itertools
import math
from collections.abc import Callable

from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I16, I32, Value, Variable
from qcandle.kernels.cpu.kv_cache import VALUE_LIMIT, Heads, Part
from qcandle.program.state import PAGE

SEGMENT = 256
TILE = 6
EMPTY = -1e30  # the peak of no scores
_WEIGHTS_LENGTH = 32750.0  # of i16 codes: with rounding's 8, times 16 * VALUE_LIMIT, it stays below 2 ** 31

Totals = dict[tuple[int, int], Variable]
Adjust = Callable[[Value, Value], Value]
"""From a vector of scores, and the position of the first one's key, to the scores that the softmax takes."""


def partial_size(heads: Heads) -> int:
    """Bytes for one query head: the weighted values, then the peak score and the sum of the weights."""
    return 4 * (heads.values.padded + 16)


def tile_scratch_size(heads: Heads) -> int:
    return (TILE + 1) * 4 * SEGMENT + TILE * partial_size(heads)


class _Streams:
    """Prefetches from several addresses in turn, since memory serves a few sequential streams faster than one."""

    def __init__(self, k: Machine, starts: list[Value]) -> None:
        self._k, self._cursors = k, [k.variable(start) for start in starts]

    def fetch(self, size: int) -> None:
        current, *others = (cursor.value for cursor in self._cursors)
        for line in range(0, size, 64):
            self._k.prefetch(current + line, self._k.isa.stream_level)
        for cursor, value in zip(self._cursors, [*others, current + size], strict=True):
            cursor.value = value


class Tile:
    """`rows` query rows against positions [low, high) of one segment, in float32.

    While the first tile of a segment reads its keys it fetches its values, and then the next segment's keys.
    """

    def __init__(
        self, k: Machine, heads: Heads, rows: int, queries: Value, page: Callable[[Value], Value],
        low: Value, high: Value, first: Value, scratch: Value,
    ) -> None:  # fmt: skip
        self.k, self.heads, self.rows, self.low, self.high = k, heads, range(rows), low, high
        self._queries, self._page, self._first, self._scratch = queries, page, first, scratch
        registers = k.isa.registers - (heads.keys.depth > 1 and k.isa.dot != "vnni")  # one for a product
        self._vectors = max(n for n in (2, 4, 8) if n * rows + min(n, rows) < registers)
        self._step = 2 * k.lanes  # positions that the softmax takes at a time
        self._start, self._stop = low // self._step * self._step, (high + (self._step - 1)) // self._step * self._step

    def result(self, row: int | Value) -> Value:
        return self._scratch + row * partial_size(self.heads) + 4 * (TILE + 1) * SEGMENT

    def score(self) -> None:
        k, keys, width = self.k, self.heads.keys, min(PAGE, self._vectors * self.k.lanes)
        with k.loop(self.low // width * width, self.high, width) as position:
            page, slot, totals = self._page(position), position % PAGE, self._totals(width)
            share, number = width * keys.padded * keys.item, position % SEGMENT // width
            if self.heads.latent:
                streams = _Streams(k, [self._page(position + self._first.where(PAGE, 0)) + slot // width * share])
            else:
                streams = self._streams(self.heads.values, 0, keys.bytes, number * share, share)
                with k.when(self._first & slot.equals(0)):
                    self.heads.values.prefetch_scales(k, page + keys.bytes)
                    keys.prefetch_scales(k, self._page(position + SEGMENT))
            for index, run in enumerate(keys.runs):
                scale = functools.cache(lambda column, i=index: keys.load_scales(k, page, i, slot + column, k.lanes))
                for column in range(0, width if keys.storage == "q8_0" else 0, k.lanes):
                    scale(column)  # outside the loop
                with k.loop(run.start, run.stop, keys.depth) as dimension:
                    query = self._queries + dimension * (4 // keys.depth)
                    factors = [query + row * self.heads.query_size for row in self.rows]
                    self._accumulate(totals, factors, self.heads.key(page, dimension, slot), streams, scale)
            for (row, column), total in totals.items():
                k.store(self._score(row, position) + 4 * column, self._as_score(total.value, row, scale, column))

    def mask(self, row: Value, first: Value, last: Value, adjust: Adjust | None) -> None:
        """For a query that sees the positions from `first` to `last`. It finds the row's peak too."""
        k, kind, begin = self.k, F32.of(self._step), self._score(row, self._start)
        end = begin + (self._stop - self._start) * 4
        needed = (first > self._start) | (last + 1 < self._stop) | (adjust is not None)
        with k.when(needed), k.loop(self._start, self._stop, self._step) as key:
            address, keys = self._score(row, key), k.constant(I32.of(self._step), range(self._step)) + key.to(I32)
            scores = adjust(k.load(address, kind), key) if adjust else k.load(address, kind)
            k.store(address, ((keys >= first.to(I32)) & (keys <= last.to(I32))).where(scores, float("-inf")))
        peaks = k.variable(k.constant(kind, EMPTY))
        with k.loop(begin, end, 4 * self._step) as address:
            peaks.value = k.load(address, kind).max(peaks.value)
        k.store(self._peak(row), peaks.value.fold(Value.max))

    def weigh(self) -> None:
        """Turns scores into weights."""
        k, kind = self.k, F32.of(self._step)
        with k.loop(0, len(self.rows)) as row:
            begin, total = self._score(row, self._start), k.variable(k.constant(kind, 0))
            peak = k.load(self._peak(row), F32).spread(self._step)
            with k.loop(begin, begin + (self._stop - self._start) * 4, 4 * self._step) as address:
                weights = k.exp(k.load(address, kind) - peak)
                k.store(address, weights)
                total.value += weights
            k.store(self._peak(row) + 4, total.value.fold())

    def gather(self) -> None:
        k, heads, values = self.k, self.heads, self.heads.values
        fitting = (n * k.lanes for n in range(1, self._vectors + 1) if values.padded % (n * k.lanes) == 0)
        width = max(n for n in fitting if values.storage != "q8_0" or n % 32 == 0 or 32 % n == 0)
        depth, size = values.depth, 4 // values.depth
        with k.loop(0, values.padded, width) as dimension:
            totals = self._totals(width)
            with k.loop(self.low // PAGE * PAGE, self.high, PAGE) as base:
                page, weights = self._page(base), self._scratch + base % SEGMENT * size
                share = PAGE * width * values.item
                number = dimension // width * (SEGMENT // PAGE) + base % SEGMENT // PAGE
                streams = self._streams(heads.keys, SEGMENT, 0, number * share, share)
                with k.loop((self.low // depth * depth - base).max(0), (self.high - base).min(PAGE), depth) as slot:

                    def scale(column: int) -> Value:
                        return values.load_scales(k, page + heads.keys.bytes, dimension // 32 + column // 32, slot, 1)

                    factors = [weights + slot * size + row * (4 * SEGMENT) for row in self.rows]
                    self._accumulate(totals, factors, heads.value(page, dimension, slot), streams, scale)
            for (row, column), total in totals.items():
                k.store(self.result(row) + (dimension + column) * 4, self._as_result(total.value, row))

    def _streams(self, part: Part, later: int, start: int, done: Value, share: int) -> _Streams:
        """For `share` bytes, after the first `done`, of the `part` at `start` in the pages `later` positions on.

        A tile of few rows waits for memory, so it takes them from all the pages of a full segment at once.
        """
        pages, size = SEGMENT // PAGE, PAGE * part.padded * part.item
        count = pages if len(self.rows) < TILE else 1
        spread = (self.high - self.low).equals(SEGMENT) & (count > 1)

        def address(offset: Value) -> Value:
            position = (self.low // SEGMENT * SEGMENT + offset // size * PAGE).min(self.high - 1)
            return self._first.where(self._page(position + later) + start + offset % size, self._scratch)

        offsets = (spread.where(done // pages + each * size, done + each * share // count) for each in range(count))
        return _Streams(self.k, [address(offset) for offset in offsets])

    def _score(self, row: int | Value, position: Value) -> Value:
        return self._scratch + (position % SEGMENT + row * SEGMENT) * 4

    def _peak(self, row: int | Value) -> Value:
        return self.result(row) + 4 * self.heads.values.padded

    def _totals(self, width: int) -> Totals:
        """By (row, column), in the order that holds the fewer operands in registers."""
        k, keys = self.k, list(itertools.product(self.rows, range(0, width, self.k.lanes)))
        order = keys if len(self.rows) * k.lanes > width else sorted(keys, key=lambda key: key[1])
        return {key: k.variable(k.constant(k.floats if self.heads.keys.depth == 1 else k.ints, 0)) for key in order}

    def _accumulate(
        self, totals: Totals, factors: list[Value], cached: Value, streams: _Streams, scale: Callable[[int], Value]
    ) -> None:
        """totals[row, column] += the lane at factors[row] * the cached vector at `column`"""
        k, part = self.k, self.heads.keys  # the values have the same type
        lane, kind = part.item * part.depth, F32 if part.depth == 1 else I32
        factor = functools.cache(lambda row: k.load(factors[row], kind).spread(k.lanes))
        operand = functools.cache(lambda column: part.load(k, cached + column * lane, lambda: scale(column)))
        streams.fetch((max(totals)[1] + k.lanes) * lane)
        for (row, column), total in totals.items():
            total.value = self._multiply_add(operand(column), factor(row), total.value)

    def _multiply_add(self, cached: Value, factor: Value, total: Value) -> Value:
        return self.k.fma(cached, factor, total)

    def _as_score(self, total: Value, row: int, scale: Callable[[int], Value], column: int) -> Value:
        return total

    def _as_result(self, total: Value, row: int) -> Value:
        return total


class WordTile(Tile):
    """For an i16 cache, at twice the products per instruction.

    Each weight is multiplied by its value's scale, and then a row's weights are rounded to int16, in place.
    """

    def weigh(self) -> None:
        k, kind, step = self.k, F32.of(self._step), self._step
        scales, length = self._score(TILE, self._start), (self._stop - self._start) * 4
        with k.loop(self._start, self._stop, step) as position:  # the rest of a page may hold NaN
            stored = self.heads.values.load_scales(
                k, self._page(position) + self.heads.keys.bytes, 0, position % PAGE, step
            )
            written = k.constant(I32.of(step), range(step)) < (self.high - position).to(I32)
            k.store(self._score(TILE, position), written.where(stored, 0.0))
        with k.loop(0, len(self.rows)) as row:
            begin, peak = self._score(row, self._start), k.load(self._peak(row), F32).spread(step)
            total, squares = (k.variable(k.constant(kind, 0)) for _ in range(2))
            with k.loop(0, length, 4 * step) as offset:
                weights = _coarse_exp(k, k.load(begin + offset, kind) - peak)
                scaled = weights * k.load(scales + offset, kind)
                k.store(begin + offset, scaled)
                total.value, squares.value = total.value + weights, k.fma(scaled, scaled, squares.value)
            unit = squares.value.fold().sqrt() * (1 / _WEIGHTS_LENGTH)
            for index, value in enumerate((total.value.fold(), unit * (1 / VALUE_LIMIT), 1.0 / unit.max(1e-30)), 1):
                k.store(self._peak(row) + 4 * index, value)
        with k.loop(0, len(self.rows)) as row:
            begin, inverse = self._score(row, self._start), k.load(self._peak(row) + 12, F32).spread(step)
            codes = begin - self._start % SEGMENT * 2
            with k.loop(0, length // 2, 2 * step) as offset:
                rounded = k.fma(k.load(begin + offset * 2, kind), inverse, 2.0**23)  # the integer is in the low bits
                k.store(codes + offset, rounded.view(I16).pick(range(0, 2 * step, 2)))

    def _multiply_add(self, cached: Value, factor: Value, total: Value) -> Value:
        return self.k.pin(self.k.add_dot_words(total, cached, factor))

    def _as_score(self, total: Value, row: int, scale: Callable[[int], Value], column: int) -> Value:
        own = self.k.load(self._queries + row * self.heads.query_size + 2 * self.heads.keys.padded, F32)
        return total.to(F32) * own * scale(column)

    def _as_result(self, total: Value, row: int) -> Value:
        return total.to(F32) * self.k.load(self._peak(row) + 8, F32)


def _coarse_exp(k: Machine, x: Value) -> Value:
    """For x <= 0: within 4e-6, and 0 below -24, long before a square could be subnormal. NaN stays NaN."""
    rounder = 1.5 * 2**23 + 127  # adding it leaves a float's exponent in the low bits
    shifted = k.fma(x, math.log2(math.e), rounder)
    rest, series = k.fma(x, math.log2(math.e), rounder - shifted), k.typed(x.type, 0.009582853)
    for coefficient in (0.055906426, 0.24024099, 0.69312418, 1.0):  # fitted to 2 ** rest
        series = k.fma(series, rest, coefficient)
    return (x < -24.0).where(0.0, series * (shifted.view(I32) << 23).view(F32))


class LatentTile(Tile):
    """The values are the ends of the keys. A vector holds positions, so each result is a sum across lanes."""

    def gather(self) -> None:
        k, heads, keys = self.k, self.heads, self.heads.keys
        width, skipped = math.gcd(self._vectors, keys.size, heads.values.size), keys.size - heads.values.size
        start, whole = self.low // k.lanes * k.lanes, self.high // k.lanes * k.lanes

        def add(page: Value, slot: Value, weights: Value, written: Value | None = None) -> None:
            def scale() -> Value:
                return keys.load_scales(k, page, dimension // 32, slot, k.lanes)

            cached = heads.key(page, dimension, slot)
            values = [keys.load(k, cached + column * PAGE * keys.item, scale) for column in range(width)]
            values = values if written is None else [written.where(value, 0.0) for value in values]
            for row in self.rows:
                weight = k.load(weights + row * (4 * SEGMENT), k.floats)
                for total, value in zip(totals[row], values, strict=True):
                    total.value = k.fma(value, weight, total.value)

        with k.loop(skipped, keys.size, width) as dimension:
            totals = [[k.variable(k.zeros()) for _ in range(width)] for _ in self.rows]
            with k.loop(start // PAGE * PAGE, whole, PAGE) as base:
                page, weights = self._page(base), self._score(0, base)
                with k.loop((start - base).max(0), (whole - base).min(PAGE), k.lanes) as slot:
                    add(page, slot, weights + slot * 4)
            with k.when(whole < self.high):  # the rest of a page may hold NaN
                written = k.lane_numbers() < (self.high - whole).to(I32).spread(k.lanes)
                add(self._page(whole), whole % PAGE, self._score(0, whole), written)
            for row in self.rows:
                for column, total in enumerate(totals[row]):
                    k.store(self.result(row) + (dimension + (column - skipped)) * 4, total.value.fold())
