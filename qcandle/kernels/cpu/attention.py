"""Attention over a paged cache with an online softmax, as in FlashAttention (Dao et al., 2022).

A KV head's query rows are [token][member of its group]. A task takes an item for one KV head: it appends the item's
keys and values, rotates its queries, and cuts its rows into tiles.

    scratch    the tile's own space, then the item's queries, then its partial results
    partials   [row of an item that is one of several][KV head](weighted values, peak, sum)

Positions are taken in fixed segments. Each gives a partial result (peak score, sum of weights, weighted values), and
partial results are merged in order. Merging into an empty one is exact, so the bits are the same whether one task walks
all the segments or each has a task of its own.
"""

from typing import NamedTuple

from qcandle.jit.compiler import Kernel, Real
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, Value
from qcandle.kernels.cpu import kv_cache
from qcandle.kernels.cpu.attention_tile import (
    EMPTY,
    SEGMENT,
    TILE,
    LatentTile,
    Tile,
    WordTile,
    partial_size,
    tile_scratch_size,
)
from qcandle.kernels.cpu.kv_cache import Heads, Rotation
from qcandle.kernels.cpu.rows import row_stride
from qcandle.program.state import PAGE

ITEM_ROWS = 16 * TILE  # at most
WHOLE = -1
BIAS_MARGIN = 32  # copies of each end of a row of position biases, so that a vector may lie wholly beyond it


class Item(NamedTuple):
    """Some query rows of one sequence against a range of segments. Tokens and rows count from the batch's first."""

    pages: Value  # address of the sequence's page addresses, which go on for a segment past its end
    origin: Value  # a token's position, less its number
    first_stored: Value  # the tokens that it appends, whose keys no other item of this step reads
    last_stored: Value
    row: Value
    rows: Value
    horizon: Value  # a token sees up to its own position or this one, whichever is later
    first_segment: Value
    last_segment: Value
    partial: Value  # where its first row's result goes, or WHOLE if it has all the segments and writes the output


class Features(NamedTuple):
    """Which parts of `ops.Attention` are in use."""

    rotation: Rotation
    fills: bool
    capped: bool
    biased: bool
    sinks: bool


def scratch_size(heads: Heads) -> int:
    return tile_scratch_size(heads) + ITEM_ROWS * (heads.query_size + partial_size(heads))


def _soft_cap(k: Machine, x: Value, cap: Value) -> Value:
    return k.fma(-2.0 / (k.exp(x * (2.0 / cap)) + 1.0), cap, cap)


def _clear(k: Machine, heads: Heads, partial: Value) -> None:
    k.store(partial, k.constant(F32.of(heads.values.padded + 2), [0] * heads.values.padded + [EMPTY, 0]))


def _merge(k: Machine, heads: Heads, into: Value, other: Value) -> None:
    end = 4 * heads.values.padded
    peaks, sums = ([k.load(partial + end + offset, F32) for partial in (into, other)] for offset in (0, 4))
    peak = peaks[0].max(peaks[1])
    factors = k.exp(k.vector(peaks) - peak)
    k.store(into + end, k.vector([peak, k.fma(sums[0], factors[0], sums[1] * factors[1])]))
    kept, added = (factors[index].spread(16) for index in range(2))
    with k.loop(0, end, 64) as offset:
        old, new = (k.load(partial + offset, F32.of(16)) for partial in (into, other))
        k.store(into + offset, k.fma(old, kept, new * added))


def _head_of(rows: Value, token: Value, head: Value, count: int, size: int) -> Value:
    """Its address in rows of `count` heads."""
    return rows + token * row_stride(count * size) + head * (4 * size)


def _write(
    k: Machine, heads: Heads, partial: Value, sinks: Value | None, out: Value, token: Value, head: Value
) -> None:
    """The output of a query head, from the merged result of all its segments."""
    peak, total = (k.load(partial + 4 * (heads.values.padded + index), F32) for index in range(2))
    if sinks is not None:
        total += k.exp(k.load(sinks + head * 4, F32) - peak)
    size = heads.values.size
    k.store(_head_of(out, token, head, heads.kv * heads.group, size), k.load(partial, F32.of(size)) * (1.0 / total))


@Kernel
def attend(
    k: Machine, heads: Heads, features: Features, /, first: Value, last: Value, scratch: Value, *,
    items: Value, item_count: Value, q: Value, keys: Value, values: Value, angles: Value, layer: Value, scale: Real,
    window: Value, cap: Real, bias: Value, bias_stride: Value, bias_center: Value, sinks: Value, partials: Value,
    out: Value,
) -> None:  # fmt: skip
    """Tasks are [KV head][item]."""
    count, group, queries = k.load(item_count), heads.group, scratch + tile_scratch_size(heads)
    kind = LatentTile if heads.latent else WordTile if heads.keys.storage == "i16" else Tile
    with k.loop(first, last) as task:
        head, item = task // count, Item(*k.load_row(items, task % count, len(Item._fields)))
        whole, offset = item.partial.equals(WHOLE), layer + head * heads.stride
        shared = partials + (item.partial * heads.kv + head) * partial_size(heads)
        results = whole.where(queries + ITEM_ROWS * heads.query_size, shared)
        result_stride = whole.where(1, heads.kv) * partial_size(heads)

        def page(position: Value) -> Value:
            return k.load(item.pages + position // PAGE * 8) + offset

        def token(row: Value) -> Value:
            return (item.row + row) // group

        def query_head(row: Value) -> Value:
            return head * group + (item.row + row) % group

        def first_seen(row: Value) -> Value:
            return item.origin + token(row) + 1 - window

        def last_seen(row: Value) -> Value:
            return (item.origin + token(row)).max(item.horizon)

        def seen(segment: Value, top: Value, bottom: Value) -> tuple[Value, Value]:
            """The positions of a segment that the rows from `top` to `bottom` see."""
            return segment.max(first_seen(top)), (segment + SEGMENT).min(last_seen(bottom) + 1)

        def rotated(rows: Value, token: Value, head: Value, count: int) -> Value:
            x = k.load(_head_of(rows, token, head, count, heads.keys.size), F32.of(heads.keys.size))
            return features.rotation.apply(k, x, angles, token)

        def add_tile(segment: Value, top: Value, height: int) -> None:
            low, high = seen(segment, top, top + (height - 1))
            with k.when(low < high):
                tile = kind(k, heads, height, queries + top * heads.query_size, page, low, high, top.equals(0), scratch)
                tile.score()
                with k.loop(0, height) as row:

                    def adjust(scores: Value, key: Value) -> Value:
                        scores = _soft_cap(k, scores, cap) if features.capped else scores
                        if not features.biased:
                            return scores
                        index = key - item.origin - token(top + row) + bias_center
                        index = index.max(0).min(2 * bias_center + 1 - scores.type.lanes)
                        return scores + k.load(bias + query_head(top + row) * bias_stride + index * 4, scores.type)

                    plain = not (features.capped or features.biased)
                    tile.mask(row, first_seen(top + row), last_seen(top + row), None if plain else adjust)
                tile.weigh()
                tile.gather()
                with k.loop(0, height) as row:
                    _merge(k, heads, results + (top + row) * result_stride, tile.result(row))

        with k.when((item.rows > 0) & (whole | task.equals(first))):  # no earlier segment has fetched these keys
            low, high = seen(item.first_segment * SEGMENT, k.typed(item.rows.type, 0), item.rows - 1)
            with k.loop(low // PAGE * PAGE, high, PAGE) as base:
                start = page(base)
                with k.loop(start, start + heads.keys.bytes, 64) as line:
                    k.prefetch(line, k.isa.stream_level)
        if features.fills:
            with k.loop(item.first_stored, item.last_stored) as stored:
                position = item.origin + stored
                place = page(position), position % PAGE
                with k.when(stored.equals(item.first_stored) | (position % 16).equals(0)):
                    kv_cache.prefetch_slot(k, heads, *place)
                kv_cache.store_key(k, heads, rotated(keys, stored, head, heads.kv), *place, queries)
                if not heads.latent:
                    size = heads.values.size
                    value = k.load(_head_of(values, stored, head, heads.kv, size), F32.of(size))
                    kv_cache.store_value(k, heads, value, *place, queries)
        with k.loop(0, item.rows) as row:
            query = rotated(q, token(row), query_head(row), heads.kv * group) * scale
            kv_cache.store_query(k, heads, query, queries + row * heads.query_size)
            _clear(k, heads, results + row * result_stride)
        with k.loop(item.first_segment * SEGMENT, item.last_segment * SEGMENT, SEGMENT) as segment:
            done = k.variable(0)
            for height in (TILE, max(group % TILE, 2), 1):
                with k.repeat(lambda height=height: done.value + height <= item.rows):  # type: ignore[misc]
                    add_tile(segment, done.value, height)
                    done.value += height
        with k.when(whole), k.loop(0, item.rows) as row:
            result = results + row * result_stride
            _write(k, heads, result, sinks if features.sinks else None, out, token(row), query_head(row))


@Kernel
def finish(
    k: Machine, heads: Heads, has_sinks: bool, /, first: Value, last: Value, scratch: Value, *,
    partials: Value, merges: Value, sinks: Value, out: Value,
) -> None:  # fmt: skip
    """For tokens whose segments had tasks of their own. Tasks are [merge][query head].

    A merge is (token, the partial result of its first row, segments, rows from one segment's results to the next's).
    """
    count, stride = heads.kv * heads.group, heads.kv * partial_size(heads)
    with k.loop(first, last) as task:
        (token, start, parts, spacing), head = k.load_row(merges, task // count, 4), task % count
        merged = partials + (start + head % heads.group) * stride + head // heads.group * partial_size(heads)
        with k.loop(1, parts) as part:
            _merge(k, heads, merged, merged + part * spacing * stride)
        _write(k, heads, merged, sinks if has_sinks else None, out, token, head)
