"""Linear layers and experts: tasks of one strip each, and what is applied to their sums."""

from typing import NamedTuple

from qcandle.jit.compiler import Kernel, Real
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I32, I64, Value
from qcandle.kernels.cpu import product
from qcandle.kernels.cpu.rows import row_stride
from qcandle.kernels.layout import STRIP
from qcandle.program.ops import Activation


class Finish(NamedTuple):
    activation: Activation | None = None
    gated: bool = False
    capped: bool = False
    residual: bool = False


class Factor(NamedTuple):
    """A matrix and its input, as a table of int64."""

    weights: Value
    panel_bytes: Value
    blocks: Value
    strip_bytes: Value
    inputs: Value
    record: Value
    slab_bytes: Value
    bias: Value
    one: Value  # the product's kernel for each regime
    few: Value
    many: Value

    def strip(self, index: Value) -> Value:
        """Its address. The index counts over all the experts."""
        return self.weights + index * self.strip_bytes


def scratch_size(tokens: int) -> int:
    return product.SCRATCH + 2 * (tokens + product.TOKEN_PADDING) * STRIP * 4


def soft_cap(k: Machine, x: Value, cap: Value) -> Value:
    return k.fma(-2.0 / (k.exp(x * (2.0 / cap)) + 1.0), cap, cap)


def _activate(k: Machine, x: Value, activation: Activation) -> Value:
    return x / (k.exp(-x if activation == "silu" else x * k.fma(x * x, -0.0713548163, -1.5957691216)) + 1.0)


@Kernel
def linear(
    k: Machine, finish: Finish, /, first: Value, last: Value, scratch: Value, *,
    factors: Value, strips: Value, groups: Value, out: Value, stride: Value, residual: Value, cap: Real,
) -> None:  # fmt: skip
    """Tasks are [group][strip]. A group is (expert, first row, rows); a dense layer has one."""
    parts, panels = range(1 + finish.gated), STRIP // k.lanes
    opening = k.load_row(groups, first // strips, 3)[0] * strips + first % strips
    for part in parts:  # each strip prefetches the start of the next, but nothing has done so for the first
        factor = Factor(*k.load_row(factors, part, len(Factor._fields)))
        with k.loop(0, 3 * product.AHEAD // panels, 64) as offset:
            for panel in range(panels):
                k.prefetch(factor.strip(opening) + panel * factor.panel_bytes + offset, k.isa.stream_level)
    with k.loop(first, last) as task:
        (expert, start, tokens), strip = k.load_row(groups, task // strips, 3), task % strips
        size = (tokens + product.TOKEN_PADDING) * (4 * STRIP)
        sums = [scratch + product.SCRATCH + size * part for part in parts]
        with k.when(tokens > 0):
            for part in parts:
                factor = Factor(*k.load_row(factors, part, len(Factor._fields)))
                bias = k.load(factor.bias + strip * (4 * STRIP), F32.of(STRIP))
                with k.loop(0, size, 4 * STRIP) as offset:
                    k.store(sums[part] + offset, bias)
                k.call_address(
                    tokens.equals(1).where(factor.one, (tokens <= k.isa.few).where(factor.few, factor.many)),
                    factor.strip(expert * strips + strip), factor.panel_bytes,
                    factor.blocks, factor.inputs + start * factor.record, factor.slab_bytes,
                    tokens, sums[part], scratch, 0,
                )  # fmt: skip
        with k.loop(0, tokens) as token:
            for row in range(0, STRIP, k.lanes):
                y, *up = (k.load(part + (token * STRIP + row) * 4, k.floats) for part in sums)
                offset = (start + token) * stride + (strip * STRIP + row) * 4
                y = _activate(k, y, finish.activation) if finish.activation else y
                y = y * up[0] if finish.gated else y
                y = soft_cap(k, y, cap) if finish.capped else y
                k.store(out + offset, y + k.load(residual + offset, k.floats) if finish.residual else y)


@Kernel
def route(
    k: Machine, experts: int, used: int, normalize: bool, /, first: Value, last: Value, scratch: Value, *,
    scores: Value, chosen: Value, weights: Value,
) -> None:  # fmt: skip
    """Each token's experts and their weights, [token][rank]. Any scores, NaN too, give `used` different experts."""
    with k.loop(first, last) as token:
        row, peak, total = scores + token * row_stride(experts), k.variable(float("-inf")), k.variable(0.0)
        with k.loop(0, experts) as expert:
            peak.value = k.load(row + expert * 4, F32).max(peak.value)
        with k.loop(0, experts) as expert:
            share = k.exp(k.load(row + expert * 4, F32) - peak.value)
            total.value += share
            k.store(scratch + expert * 4, abs(share))
        kept = k.variable(0.0)
        with k.loop(token * used, (token + 1) * used) as slot:
            best, top = k.variable(0), k.variable(k.constant(I32, -1))
            with k.loop(0, experts) as expert:
                bits = k.load(scratch + expert * 4, I32)
                best.value, top.value = (bits > top.value).where(expert, best.value), bits.max(top.value)
            k.store(scratch + best.value * 4, k.constant(I32, -1))
            k.store(chosen + slot * 8, best.value)
            k.store(weights + slot * 4, top.value)
            kept.value += top.value.view(F32)
        with k.loop(token * used, (token + 1) * used) as slot:
            k.store(weights + slot * 4, k.load(weights + slot * 4, F32) / (kept if normalize else total).value)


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
        counter = scratch + k.load(chosen + slot * 8) * 8
        k.store(counter, k.load(counter) + 1)
    with k.loop(0, experts) as expert:
        count = k.load(scratch + expert * 8)
        k.store(scratch + expert * 8, start.value)
        with k.when(count > 0):
            k.store(groups + filled.value * 24, k.vector([expert, start.value, count]))
            filled.value += 1
        start.value += count
    with k.loop(0, slots) as slot:
        cursor = scratch + k.load(chosen + slot * 8) * 8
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
            total.value = k.fma(values, k.load(weights + slot * 4, F32), total.value)
        k.store(out + token * row_stride(width) + offset, total.value)
