"""Routing, and what surrounds the experts' products: sorting the tokens by expert, and summing the results."""

from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I32, I64, Value
from qcandle.kernels.cpu.rows import row_stride
from qcandle.kernels.layout import STRIP
from qcandle.program.ops import Router

_TAKEN = -(1 << 31)  # below every key


def route_scratch_size(experts: int) -> int:
    return 4 * row_stride(experts)


def _key(x: Value) -> Value:
    """Turns floats into integers of the same order, in which NaN too has a place, and turns those back."""
    bits = x.view(I32)
    return (bits < 0).where(bits ^ 0x7FFFFFFF, bits).max(_TAKEN + 1)


def _take_best(k: Machine, keys: Value, count: int) -> tuple[Value, Value]:
    """The index of the largest key, and the float that it stands for. It is then marked as taken."""
    best, top = k.variable(0), k.variable(k.constant(I32, _TAKEN))
    with k.loop(0, count) as index:
        key = k.load(keys + index * 4, I32)
        best.value, top.value = (key > top.value).where(index, best.value), key.max(top.value)
    k.store(keys + best.value * 4, k.constant(I32, _TAKEN))
    return best.value, _key(top.value).view(F32)


def _limit_to_groups(k: Machine, router: Router, size: int, keys: Value, copy: Value, group_keys: Value) -> None:
    """Marks the experts outside the best groups as taken."""
    with k.loop(0, router.groups) as group:
        with k.loop(0, 4 * size, 4) as offset:
            k.store(copy + offset, k.load(keys + group * (4 * size) + offset, I32))
        total = k.variable(0.0)
        with k.loop(0, router.group_top):
            total.value += _take_best(k, copy, size)[1]
        k.store(group_keys + group * 4, _key(total.value))
    with k.loop(0, router.groups_used):
        _take_best(k, group_keys, router.groups)
    with k.loop(0, size * router.groups) as expert, k.when(k.load(group_keys + expert // size * 4, I32) > _TAKEN):
        k.store(keys + expert * 4, k.constant(I32, _TAKEN))


@Kernel
def route(
    k: Machine, experts: int, router: Router, biased: bool, scaled: bool, /, first: Value, last: Value, scratch: Value,
    *, scores: Value, bias: Value, scales: Value, chosen: Value, weights: Value,
) -> None:  # fmt: skip
    """Tasks are tokens. Any scores, NaN too, give `used` different experts."""
    shares, keys, copy, group_keys = (scratch + index * row_stride(experts) for index in range(4))
    with k.loop(first, last) as token:
        row, peak = scores + token * row_stride(experts), k.variable(float("-inf"))
        total = k.variable(0.0 if router.function == "softmax" else 1.0)  # what the shares are yet to be divided by
        if router.function == "softmax":
            with k.loop(0, 4 * experts, 4) as offset:
                peak.value = k.load(row + offset, F32).max(peak.value)
        with k.loop(0, 4 * experts, 4 * k.lanes) as offset:
            x = k.load(row + offset, k.floats)
            k.store(shares + offset, k.exp(x - peak.value) if router.function == "softmax" else 1.0 / (k.exp(-x) + 1.0))
        if router.function == "softmax":
            with k.loop(0, 4 * experts, 4) as offset:
                total.value += k.load(shares + offset, F32)
        with k.loop(0, 4 * experts, 4 * k.lanes) as offset:
            x = k.load(shares + offset, k.floats)
            k.store(keys + offset, _key(x / total.value + k.load(bias + offset, k.floats) if biased else x))
        if router.groups_used < router.groups:
            _limit_to_groups(k, router, experts // router.groups, keys, copy, group_keys)
        kept, start = k.variable(1e-20), token * row_stride(router.used)
        with k.loop(start, start + 4 * router.used, 4) as slot:
            expert = _take_best(k, keys, experts)[0]
            share = k.load(shares + expert * 4, F32)
            k.store(chosen + slot, expert.to(F32))
            k.store(weights + slot, share * k.load(scales + expert * 4, F32) if scaled else share)
            kept.value += share
        with k.loop(start, start + 4 * router.used, 4) as slot:
            k.store(weights + slot, k.load(weights + slot, F32) / (kept if router.normalize else total).value)


def _slot(k: Machine, rows: Value, slot: Value, used: int) -> Value:
    """A value of one of `route`'s outputs. Slots are [token][rank]."""
    return k.load(rows + slot // used * row_stride(used) + slot % used * 4, F32)


@Kernel
def group_by_expert(
    k: Machine, experts: int, used: int, /, first: Value, last: Value, scratch: Value, *,
    batch: Value, chosen: Value, groups: Value, tokens: Value, rows: Value,
) -> None:  # fmt: skip
    """A counting sort, as one task. Sorted row `rows[slot]` serves a token's slot; `tokens` maps it back."""
    slots, filled, start = k.load_row(batch, 0, 3)[2] * used, k.variable(0), k.variable(0)
    with k.loop(0, experts) as expert:
        k.store(scratch + expert * 8, 0)
        k.store(groups + expert * 24 + 16, 0)
    with k.loop(0, slots) as slot:
        counter = scratch + _slot(k, chosen, slot, used).to(I64) * 8
        k.store(counter, k.load(counter) + 1)
    with k.loop(0, experts) as expert:
        count = k.load(scratch + expert * 8)
        k.store(scratch + expert * 8, start.value)
        with k.when(count > 0):
            k.store(groups + filled.value * 24, k.vector([expert, start.value, count]))
            filled.value += 1
        start.value += count
    with k.loop(0, slots) as slot:
        cursor = scratch + _slot(k, chosen, slot, used).to(I64) * 8
        row = k.load(cursor, I64)
        k.store(cursor, row + 1)
        k.store(rows + slot * 8, row)
        k.store(tokens + row * 8, slot // used)


@Kernel
def mix_experts(
    k: Machine, width: int, used: int, /, first: Value, last: Value, scratch: Value, *,
    x: Value, rows: Value, weights: Value, out: Value,
) -> None:  # fmt: skip
    with k.loop(first, last) as token, k.loop(0, 4 * width, 4 * STRIP) as offset:
        total = k.variable(k.constant(F32.of(STRIP), 0))
        with k.loop(token * used, (token + 1) * used) as slot:
            values = k.load(x + k.load(rows + slot * 8) * row_stride(width) + offset, F32.of(STRIP))
            total.value = k.fma(values, _slot(k, weights, slot, used), total.value)
        k.store(out + token * row_stride(width) + offset, total.value)
