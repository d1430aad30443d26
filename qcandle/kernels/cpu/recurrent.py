"""Causal convolution and linear attention: scans that take a sequence's tokens in order.

Each token reads its state from one address and writes it to another, which is usually the same. The arithmetic for a
token never depends on its neighbours in the batch, so any split of a prompt gives the same bits.

    convolution state        [earlier input][channel]                  channels padded to 32
    linear attention state   [head][stripe][key dimension][32 values]

The columns of a head's matrix are independent, so a task takes one stripe of 32 of them through a whole span. A stripe
is 16 kB for keys of 128, and stays in the L1 cache: a prompt is bound by arithmetic, and decoding by memory.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, Value
from qcandle.kernels.cpu.rows import row_stride
from qcandle.program.state import STRIPE, whole_stripes

CHANNEL_RUN = 512  # channels per task


class Heads(NamedTuple):
    count: int  # type: ignore[assignment]
    key_heads: int
    key_size: int
    value_size: int
    tiled: bool

    @property
    def stripes(self) -> int:
        return -(-self.value_size // STRIPE)


@Kernel
def convolution(
    k: Machine, channels: int, taps: int, /, first: Value, last: Value, scratch: Value, *,
    spans: Value, states: Value, layer: Value, x: Value, weight: Value, weight_stride: Value, out: Value,
) -> None:  # fmt: skip
    """Tasks are [span][run of channels]."""
    runs, state_stride = -(-channels // CHANNEL_RUN), 4 * whole_stripes(channels)
    with k.loop(first, last) as task, k.loop(*k.load_row(spans, task // runs, 2)) as token:  # type: ignore[arg-type]
        start, row = task % runs * (4 * CHANNEL_RUN), token * row_stride(channels)
        source, target = (block + layer for block in k.load_row(states, token, 2))
        with k.loop(start, (start + 4 * CHANNEL_RUN).min(4 * channels), 4 * k.lanes) as offset:
            inputs = [k.load(source + offset + tap * state_stride, k.floats) for tap in range(taps - 1)]
            inputs.append(k.load(x + row + offset, k.floats))
            total = k.zeros()
            for tap, values in enumerate(inputs):
                total = k.fma(values, k.load(weight + weight_stride * tap + offset, k.floats), total)
            for tap, values in enumerate(inputs[1:]):
                k.store(target + offset + tap * state_stride, values)
            k.store(out + row + offset, total)


def _weighted_sum(k: Machine, size: int, factors: Value, row: Callable[[Value], Value]) -> Value:
    """The sum of factors[i] * row(i), in enough separate totals to hide the latency of an FMA."""
    totals = [k.variable(k.constant(F32.of(STRIPE), 0)) for _ in range(math.gcd(size, k.lanes // 4))]
    with k.loop(0, size, len(totals)) as index:
        for offset, total in enumerate(totals):
            total.value = k.fma(row(index + offset), k.load(factors + (index + offset) * 4, F32), total.value)
    return functools.reduce(operator.add, (total.value for total in totals))


@Kernel
def linear_attention(
    k: Machine, heads: Heads, delta_rule: bool, /, first: Value, last: Value, scratch: Value, *,
    spans: Value, states: Value, layer: Value, q: Value, keys: Value, values: Value, decay: Value, beta: Value,
    out: Value,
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
        key, kept, value = keys + key_offset, k.load(decay + gate_offset, F32), k.load(values + value_offset, stripe)

        def old_row(index: Value) -> Value:
            return k.load(source + index * (4 * STRIPE), stripe)

        if delta_rule:
            value = k.fma(_weighted_sum(k, size, key, old_row), -kept, value) * k.load(beta + gate_offset, F32)

        def new_row(index: Value) -> Value:
            row = k.fma(value, k.load(key + index * 4, F32), old_row(index) * kept)
            k.store(target + index * (4 * STRIPE), row)
            return row

        result = _weighted_sum(k, size, q + key_offset, new_row)
        if heads.value_size % STRIPE == 0:
            k.store(out + value_offset, result)
        else:  # the columns past the head's end belong to another task
            k.store(scratch, result)
            with k.loop(0, (heads.value_size - column).min(STRIPE) * 4, 4) as offset:
                k.store(out + value_offset + offset, k.load(scratch + offset, F32))
