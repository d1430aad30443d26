"""Attention over a paged cache with an online softmax, as in FlashAttention (Dao et al., 2022).

    queries    [KV head][token][member of its group][dimension]    rotated and scaled by kv_cache.append
    scratch    scores [6 query rows][256 positions], then the rows' partial results
    partials   [token][query head](weighted values, peak, sum)

A tile of query rows shares each key and value that it loads, so a prompt is bound by float32 FMA and decoding by the
memory that the cache takes.

Positions are taken in fixed segments. Each gives a partial result (peak score, sum of weights, weighted values), and
partial results are merged in order. Merging into an empty one is exact, and a masked position adds an exact zero, so
the bits are the same whether one task walks all the segments or each has a task of its own, and for any tile.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from qcandle.jit.compiler import Kernel, Real
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I16, I32, Value, Variable
from qcandle.kernels.cpu.kv_cache import Heads
from qcandle.kernels.cpu.rows import row_stride
from qcandle.program.state import PAGE

SEGMENT = 256
TILE = 6  # query rows that share each loaded key and value
BIAS_MARGIN = 16  # copies of each end of a row of position biases, so that a vector may lie wholly beyond it
_EMPTY = -1e30  # the peak of no scores


class Item(NamedTuple):
    """Some tokens of one sequence against a range of segments."""

    pages: Value  # address of the sequence's page addresses, which go on for a segment past its end
    token: Value  # the first, as a row of the batch
    tokens: Value
    position: Value
    horizon: Value  # a token sees up to its own position or this one, whichever is later
    first_segment: Value
    last_segment: Value
    partial: Value  # where the first token's result goes


def partial_size(heads: Heads) -> int:
    """Bytes for one query head: the weighted values, then the peak and the sum."""
    return 4 * (heads.values.padded + 16)


def scratch_size(heads: Heads) -> int:
    return TILE * (4 * SEGMENT + partial_size(heads))


def _soft_cap(k: Machine, x: Value, cap: Value) -> Value:
    return k.fma(-2.0 / (k.exp(x * (2.0 / cap)) + 1.0), cap, cap)


def _clear(k: Machine, heads: Heads, partial: Value) -> None:
    k.store(partial, k.constant(F32.of(heads.values.padded + 2), [0] * heads.values.padded + [_EMPTY, 0]))


def _merge(k: Machine, heads: Heads, into: Value, other: Value) -> None:
    totals = [k.load(partial + 4 * heads.values.padded, F32.of(2)) for partial in (into, other)]
    peak = totals[0][0].max(totals[1][0])
    factors = k.exp(k.vector([totals[0][0], totals[1][0]]) - peak)
    k.store(
        into + 4 * heads.values.padded, k.vector([peak, k.fma(totals[0][1], factors[0], totals[1][1] * factors[1])])
    )
    with k.loop(0, 4 * heads.values.padded, 64) as offset:
        old, new = (k.load(partial + offset, F32.of(16)) for partial in (into, other))
        k.store(into + offset, k.fma(old, factors[0], new * factors[1]))


class Tile:
    """`rows` query rows against positions [low, high) of one segment. Scratch holds the scores and the results.

    While the first tile of a segment reads its keys it fetches its values, and then the next segment's keys.
    """

    def __init__(
        self, k: Machine, heads: Heads, rows: int, pages: Value, head: Value,
        low: Value, high: Value, first: Value, scratch: Value,
    ) -> None:  # fmt: skip
        self.k, self.heads, self.rows, self.low, self.high = k, heads, range(rows), low, high
        self._pages, self._head, self._first, self._scratch = pages, head, first, scratch
        self._vectors = max(n for n in (1, 2, 4, 8) if n * rows + min(n, rows) < k.isa.registers)

    def _page(self, position: Value) -> Value:
        return self.k.load(self._pages + position // PAGE * 8) + self._head

    def _score(self, row: int | Value, position: Value) -> Value:
        return self._scratch + (position % SEGMENT + row * SEGMENT) * 4

    def result(self, row: int | Value) -> Value:
        return self._scratch + row * partial_size(self.heads) + 4 * TILE * SEGMENT

    def _totals(self, width: int) -> dict[tuple[int, int], Variable]:
        """By (row, column), in the order that holds the fewer operands in registers."""
        keys = list(itertools.product(self.rows, range(0, width, self.k.lanes)))
        order = keys if len(self.rows) * self.k.lanes > width else sorted(keys, key=lambda key: key[1])
        return {key: self.k.variable(self.k.zeros()) for key in order}

    def _accumulate(
        self, totals: dict[tuple[int, int], Variable], factors: list[Value],
        cached: Value, ahead: Value, scale: Callable[[int], Value],
    ) -> None:  # fmt: skip
        """totals[row, column] += the float at factors[row] * the cached vector at `column`"""
        k, part = self.k, self.heads.keys  # the values have the same type
        factor = functools.cache(lambda row: k.load(factors[row], F32).spread(k.lanes))
        operand = functools.cache(lambda column: part.load(k, cached + column * part.item, lambda: scale(column)))
        for line in range(0, (max(totals)[1] + k.lanes) * part.item, 64):
            k.prefetch(cached + ahead + line, k.isa.stream_level)
        for (row, column), total in totals.items():
            total.value = k.fma(operand(column), factor(row), total.value)

    def score(self, queries: Value) -> None:
        k, heads, width = self.k, self.heads, min(PAGE, self._vectors * self.k.lanes)
        ahead = self._first.where(heads.keys.bytes, 0)
        with k.loop(self.low // width * width, self.high, width) as position:
            page, slot, totals = self._page(position), position % PAGE, self._totals(width)
            if heads.latent:
                ahead = self._first.where(self._page(position + PAGE) - page, 0)
            for index, run in enumerate(heads.keys.runs):
                scales = {
                    column: k.from_half(k.load(heads.keys.scale(page, index, slot + column), I16.of(k.lanes)))
                    for column in range(0, width if heads.keys.kv_type == "q8_0" else 0, k.lanes)
                }
                with k.loop(run.start, run.stop) as dimension:
                    factors = [queries + (dimension + row * heads.keys.size) * 4 for row in self.rows]
                    self._accumulate(totals, factors, heads.key(page, dimension, slot), ahead, scales.__getitem__)
            for (row, column), total in totals.items():
                k.store(self._score(row, position) + 4 * column, total.value)

    def weigh(
        self, row: Value, position: Value, window: Value, cap: Value | None, bias: Callable[[Value], Value] | None
    ) -> None:
        """Turns the scores of a query that sees up to `position` into weights. `bias` gives a vector from a key on."""
        k, start = self.k, self.low // self.k.lanes * self.k.lanes
        peaks, total = k.variable(k.zeros() + _EMPTY), k.variable(k.zeros())
        begin = self._score(row, start)
        end, distance = begin + (self.high - start) * 4, k.variable((position - start).to(I32) - k.lane_numbers())
        reach = window.to(I32).spread(k.lanes)
        with k.loop(begin, end, 4 * k.lanes) as address:
            scores = k.load(address, k.floats) if cap is None else _soft_cap(k, k.load(address, k.floats), cap)
            scores = scores + bias(start + (address - begin) // 4) if bias else scores
            scores = ((distance.value >= 0) & (distance.value < reach)).where(scores, float("-inf"))
            k.store(address, scores)
            peaks.value, distance.value = scores.max(peaks.value), distance.value - k.lanes
        peak = peaks.value.fold(Value.max).spread(k.lanes)
        with k.loop(begin, end, 4 * k.lanes) as address:
            weights = k.exp(k.load(address, k.floats) - peak)
            k.store(address, weights)
            total.value += weights
        k.store(self.result(row) + 4 * self.heads.values.padded, k.vector([peak[0], total.value.fold()]))

    def gather(self) -> None:
        k, heads = self.k, self.heads
        fitting = (n * k.lanes for n in range(1, self._vectors + 1) if heads.values.padded % (n * k.lanes) == 0)
        width = max(n for n in fitting if heads.keys.kv_type == "f16" or n % 32 == 0 or 32 % n == 0)
        with k.loop(0, heads.values.padded, width) as dimension:
            totals = self._totals(width)
            with k.loop(self.low // PAGE * PAGE, self.high, PAGE) as base:
                page, weights = self._page(base), [self._score(row, base) for row in self.rows]
                ahead = self._first.where(self._page(base + SEGMENT) - page - heads.keys.bytes, 0)
                with k.loop((self.low - base).max(0), (self.high - base).min(PAGE)) as slot:

                    def scale(column: int) -> Value:
                        run = dimension // 32 + column // 32
                        return k.from_half(k.load(heads.values.scale(page + heads.keys.bytes, run, slot), I16))

                    self._accumulate(
                        totals, [row + slot * 4 for row in weights], heads.value(page, dimension, slot), ahead, scale
                    )
            for (row, column), total in totals.items():
                k.store(self.result(row) + (dimension + column) * 4, total.value)

    def gather_from_keys(self) -> None:
        """For a latent cache. Here a vector holds positions, so each result is a sum across lanes."""
        k, heads, keys = self.k, self.heads, self.heads.keys
        width, skipped = math.gcd(self._vectors, keys.size, heads.values.size), keys.size - heads.values.size
        start, whole = self.low // k.lanes * k.lanes, self.high // k.lanes * k.lanes

        def add(page: Value, slot: Value, weights: Value, written: Value | None = None) -> None:
            def scale() -> Value:
                return k.from_half(k.load(keys.scale(page, dimension // 32, slot), I16.of(k.lanes)))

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


@Kernel
def attend(
    k: Machine, heads: Heads, capped: bool, biased: bool, /, first: Value, last: Value, scratch: Value, *,
    queries: Value, capacity: Value, items: Value, item_count: Value, partials: Value,
    layer: Value, window: Value, cap: Real, bias: Value, bias_stride: Value, bias_center: Value,
) -> None:  # fmt: skip
    """Tasks are [KV head][item]. Query rows are [token][member of the group]."""
    count = k.load(item_count)
    with k.loop(first, last) as task:
        head, item = task // count, Item(*k.load_row(items, task % count, len(Item._fields)))
        rows = item.tokens * heads.group

        def partial(row: Value) -> Value:
            index = ((item.partial + row // heads.group) * heads.kv + head) * heads.group + row % heads.group
            return partials + index * partial_size(heads)

        def last_seen(row: Value) -> Value:
            return (item.position + row // heads.group).max(item.horizon)

        def biases(row: Value, key: Value) -> Value:
            index = (key - item.position - row // heads.group + bias_center).max(0).min(2 * bias_center + 1 - k.lanes)
            return k.load(bias + (head * heads.group + row % heads.group) * bias_stride + index * 4, k.floats)

        with k.loop(0, rows) as row:
            _clear(k, heads, partial(row))
        with k.loop(item.first_segment * SEGMENT, item.last_segment * SEGMENT, SEGMENT) as segment:
            done = k.variable(0)
            for height in dict.fromkeys((TILE, heads.group % TILE or 1, 1)):
                with k.repeat(lambda height=height: done.value + height <= rows):  # type: ignore[misc]
                    top = done.value
                    low = segment.max(item.position + top // heads.group + 1 - window)
                    high = (segment + SEGMENT).min(last_seen(top + (height - 1)) + 1)
                    with k.when(low < high):
                        tile = Tile(
                            k, heads, height, item.pages, layer + head * heads.stride, low, high, top.equals(0), scratch
                        )
                        query = (head * capacity + item.token) * heads.group + top
                        tile.score(queries + query * (4 * heads.keys.size))
                        with k.loop(0, height) as row:
                            own = functools.partial(biases, top + row) if biased else None
                            tile.weigh(row, last_seen(top + row), window, cap if capped else None, own)
                        (tile.gather_from_keys if heads.latent else tile.gather)()
                        with k.loop(0, height) as row:
                            _merge(k, heads, partial(top + row), tile.result(row))
                    done.value = top + height


@Kernel
def finish(
    k: Machine, heads: Heads, has_sinks: bool, /, first: Value, last: Value, scratch: Value, *,
    partials: Value, merges: Value, sinks: Value, out: Value,
) -> None:  # fmt: skip
    """Tasks are tokens. `merges` gives each one's partial results: (first, count, spacing)."""
    count, size = heads.kv * heads.group, heads.values.size
    with k.loop(first, last) as token, k.loop(0, count) as head:
        start, parts, spacing = k.load_row(merges, token, 3)
        merged = partials + (start * count + head) * partial_size(heads)
        with k.loop(1, parts) as part:
            _merge(k, heads, merged, merged + part * spacing * (count * partial_size(heads)))
        peak, total = (k.load(merged + 4 * (heads.values.padded + index), F32) for index in range(2))
        if has_sinks:
            total += k.exp(k.load(sinks + head * 4, F32) - peak)
        k.store(
            out + token * row_stride(count * size) + head * (4 * size), k.load(merged, F32.of(size)) * (1.0 / total)
        )
