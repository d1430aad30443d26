"""Causal convolution, linear attention and a decaying average: scans that take a sequence's tokens in order.

Each token reads its state from one address and writes it to another, which is usually the same. The arithmetic for a
token never depends on its neighbours in the batch, so any split of a prompt gives the same bits.

    convolution state        [earlier input][channel]                  channels padded to 32
    linear attention state   [head][stripe][key dimension][32 values]
    average's state          [values' sum, weights' sum, log of their unit][channel]

The columns of a head's matrix are independent, so a task takes one stripe of 32 of them through a whole span. A stripe
is 16 kB for keys of 128, and stays in the L1 cache: a prompt is bound by arithmetic, and decoding by memory.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, Value
from qcandle.kernels.cpu.rows import row_stride
from qcandle.program.state import STRIPE, whole_stripes

TASK_CHANNELS = 64
_JOINED = 8  # tasks that go through the tokens together, at most; their state and weights stay in the L1 cache
_AHEAD = 2  # tokens by which prefetches lead, since the processor sees no stream in short parts of long rows


class Heads(NamedTuple):
    count: int  # type: ignore[assignment]
    key_heads: int
    key_size: int
    value_size: int
    tiled: bool

    @property
    def stripes(self) -> int:
        return -(-self.value_size // STRIPE)


class Rule(NamedTuple):
    """Which parts of `ops.LinearAttention` are in use."""

    delta: bool
    decays_by_key: bool
    removal: bool
    delayed: bool
    bonus: bool


@contextlib.contextmanager
def _channels(
    k: Machine, channels: int, first: Value, last: Value, spans: Value, states: Value, layer: Value
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Loops over tasks [span][run of channels], their tokens and their vectors of channels.

    Yields a vector's offset among the channels and among the rows, and its addresses in the old and new state.
    """
    runs, task = -(-channels // TASK_CHANNELS), k.variable(first)
    with k.repeat(lambda: task.value < last):
        span, run = task.value // runs, task.value % runs
        count = (last - task.value).min(runs - run).min(_JOINED)
        start, stop = run * (4 * TASK_CHANNELS), ((run + count) * (4 * TASK_CHANNELS)).min(4 * channels)
        with k.loop(*k.load_row(spans, span, 2)) as token:  # type: ignore[arg-type]
            source, target = (block + layer for block in k.load_row(states, token, 2))
            with k.loop(start, stop, 4 * k.lanes) as offset:
                yield offset, token * row_stride(channels) + offset, source + offset, target + offset
        task.value += count


@Kernel
def convolution(
    k: Machine, channels: int, taps: int, /, first: Value, last: Value, scratch: Value, *,
    spans: Value, states: Value, layer: Value, x: Value, weight: Value, weight_stride: Value, out: Value,
) -> None:  # fmt: skip
    state_stride = 4 * whole_stripes(channels)
    with _channels(k, channels, first, last, spans, states, layer) as (offset, place, source, target):
        inputs = [k.load(source + tap * state_stride, k.floats) for tap in range(taps - 1)]
        inputs.append(k.load(x + place, k.floats))
        total = k.zeros()
        for tap, values in enumerate(inputs):
            total = k.fma(values, k.load(weight + weight_stride * tap + offset, k.floats), total)
        for tap, values in enumerate(inputs[1:]):
            k.store(target + tap * state_stride, values)
        k.store(out + place, total)
        k.prefetch(x + place + _AHEAD * row_stride(channels))


@Kernel
def decaying_average(
    k: Machine, channels: int, /, first: Value, last: Value, scratch: Value, *,
    spans: Value, states: Value, layer: Value, keys: Value, values: Value, decay: Value, bonus: Value, out: Value,
) -> None:  # fmt: skip
    state_stride = 4 * whole_stripes(channels)
    with _channels(k, channels, first, last, spans, states, layer) as (offset, place, source, target):
        total, weight, unit = (k.load(source + part * state_stride, k.floats) for part in range(3))
        key, value = k.load(keys + place, k.floats), k.load(values + place, k.floats)
        unit = weight.equals(0.0).where(-1e38, unit)  # before the first token

        def joined(unit: Value, key: Value) -> list[Value]:
            peak = unit.max(key)
            old, new = k.exp(unit - peak), k.exp(key - peak)
            return [k.fma(old, total, new * value), k.fma(old, weight, new), peak]

        now = joined(unit, key + k.load(bonus + offset, k.floats))
        k.store(out + place, now[0] / now[1])
        for rows in (keys, values):
            k.prefetch(rows + place + _AHEAD * row_stride(channels))
        for part, kept in enumerate(joined(unit - k.load(decay + offset, k.floats), key)):
            k.store(target + part * state_stride, kept)


def _weighted_sum(k: Machine, size: int, factors: Value, row: Callable[[Value], Value]) -> Value:
    """The sum of factors[i] * row(i), in enough separate totals to hide the latency of an FMA."""
    totals = [k.variable(k.constant(F32.of(STRIPE), 0)) for _ in range(math.gcd(size, k.lanes // 4))]
    with k.loop(0, size, len(totals)) as index:
        for offset, total in enumerate(totals):
            total.value = k.fma(row(index + offset), k.load(factors + (index + offset) * 4, F32), total.value)
    return functools.reduce(operator.add, (total.value for total in totals))


def _triple_product(k: Machine, size: int, *vectors: Value) -> Value:
    kind = F32.of(math.gcd(size, k.lanes))
    total = k.variable(k.constant(kind, 0))
    with k.loop(0, 4 * size, 4 * kind.lanes) as offset:
        a, b, c = (k.load(vector + offset, kind) for vector in vectors)
        total.value = total.value + a * b * c
    return total.value.fold()


@Kernel
def linear_attention(
    k: Machine, heads: Heads, rule: Rule, /, first: Value, last: Value, scratch: Value, *,
    spans: Value, states: Value, layer: Value, q: Value, keys: Value, values: Value, decay: Value, decay_stride: Value,
    beta: Value, a: Value, b: Value, bonus: Value, out: Value, bonuses: Value,
) -> None:  # fmt: skip
    """Tasks are [span][head][stripe]."""
    stripes, stripe, size = heads.count * heads.stripes, F32.of(STRIPE), heads.key_size
    with k.loop(first, last) as task, k.loop(*k.load_row(spans, task // stripes, 2)) as token:  # type: ignore[arg-type]
        head, column = task % stripes // heads.stripes, task % heads.stripes * STRIPE
        key_head = head % heads.key_heads if heads.tiled else head // (heads.count // heads.key_heads)
        place = layer + task % stripes * (4 * STRIPE * size)
        source, target = (block + place for block in k.load_row(states, token, 2))
        key_offset = token * row_stride(heads.key_heads * size) + key_head * (4 * size)
        value_offset = token * row_stride(heads.count * heads.value_size) + (head * heads.value_size + column) * 4
        gate_offset = token * row_stride(heads.count) + head * 4
        decays = decay + token * decay_stride + head * (4 * size if rule.decays_by_key else 4)
        key, kept, value = keys + key_offset, k.load(decays, F32), k.load(values + value_offset, stripe)

        def old_row(index: Value) -> Value:
            return k.load(source + index * (4 * STRIPE), stripe)

        for rows in (q, keys, *((a, b) if rule.removal else ())):
            for line in range(0, 4 * size, 64):
                k.prefetch(rows + key_offset + (_AHEAD * row_stride(heads.key_heads * size) + line))
        for rows, line in itertools.product((values, out), range(0, 4 * STRIPE, 64)):
            k.prefetch(rows + value_offset + (_AHEAD * row_stride(heads.count * heads.value_size) + line))
        if rule.delta:
            value = k.fma(_weighted_sum(k, size, key, old_row), -kept, value) * k.load(beta + gate_offset, F32)
        if rule.removal:
            removed = -_weighted_sum(k, size, a + key_offset, old_row)
        if rule.bonus:
            with k.when(column.equals(0)):
                k.store(
                    bonuses + gate_offset, _triple_product(k, size, q + key_offset, bonus + key_head * (4 * size), key)
                )

        def update_row(index: Value, fetches: bool) -> Value:
            old = old_row(index)
            for line in range(0, 4 * STRIPE * fetches, 64):  # the next task's stripe
                k.prefetch(source + index * (4 * STRIPE) + (4 * STRIPE * size + line), 2)
            row = old * (k.load(decays + index * 4, F32) if rule.decays_by_key else kept)
            if rule.removal:
                row = k.fma(removed, k.load(b + key_offset + index * 4, F32), row)
            row = k.fma(value, k.load(key + index * 4, F32), row)
            k.store(target + index * (4 * STRIPE), row)
            return old if rule.delayed else row

        end, output = k.load_row(spans, task // stripes, 2)[1], k.variable(value)
        for fetches, condition in ((False, token + 1 < end), (True, token + 1 >= end)):
            with k.when(condition):
                output.value = _weighted_sum(k, size, q + key_offset, functools.partial(update_row, fetches=fetches))
        result = output.value
        if heads.value_size % STRIPE == 0:
            k.store(out + value_offset, result)
        else:  # the columns past the head's end belong to another task
            k.store(scratch, result)
            with k.loop(0, (heads.value_size - column).min(STRIPE) * 4, 4) as offset:
                k.store(out + value_offset + offset, k.load(scratch + offset, F32))
