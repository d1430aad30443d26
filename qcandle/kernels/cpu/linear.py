"""Linear layers and experts' products, as tasks of one strip of 32 rows by some or all of the tokens.

A task starts its sums from the bias, calls `product.strip_product` for each of its one or two matrices, and applies the
epilogue while the sums are still in the cache. Scratch holds the product's own space, then sums [matrix][token][32].
"""

from typing import Any, NamedTuple

from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, Value
from qcandle.kernels.cpu import elementwise, product
from qcandle.kernels.layout import STRIP
from qcandle.program.expression import Expression

_LEAST_TOKENS = 24  # in a task of their own: whole tiles, and enough to pay for unpacking the weights again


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
    bias_stride: Value  # from one expert to the next
    scale: Value  # 0 for none
    scale_stride: Value
    one: Value  # the product's kernel for each regime
    few: Value
    many: Value
    most_few: Value

    def strip(self, index: Value) -> Value:
        """Its address. The index counts over all the experts."""
        return self.weights + index * self.strip_bytes


def scratch_size(tokens: int) -> int:
    return product.SCRATCH + 2 * (tokens + product.TOKEN_PADDING) * STRIP * 4


def parts_for(threads: int, strips: int) -> int:
    """Into how many runs a dense layer may cut its tokens, so that each thread gets several tasks."""
    return max(-(-4 * (threads - 1) // strips), 1)


def part_length(tokens: Any, parts: Any) -> Any:
    """For numbers, or for a kernel's values."""
    return (tokens + (parts * _LEAST_TOKENS - 1)) // (parts * _LEAST_TOKENS) * _LEAST_TOKENS


@Kernel
def linear(
    k: Machine, matrices: int, epilogue: Expression, /, first: Value, last: Value, scratch: Value, *,
    factors: Value, strips: Value, groups: Value, parts: Value, out: Value, stride: Value, operands: Value,
) -> None:  # fmt: skip
    """Tasks are [group][part of its rows][strip]. A group is (expert, first row, rows); a dense layer has one."""
    panels = STRIP // k.lanes
    opening = k.load_row(groups, first // strips // parts, 3)[0] * strips + first % strips
    for index in range(matrices):  # each strip prefetches the start of the next, but nothing has done so for the first
        factor = Factor(*k.load_row(factors, index, len(Factor._fields)))
        with k.loop(0, 3 * product.AHEAD // panels, 64) as offset:
            for panel in range(panels):
                k.prefetch(factor.strip(opening) + panel * factor.panel_bytes + offset, k.isa.stream_level)
    with k.loop(first, last) as task:
        (expert, start, tokens), strip = k.load_row(groups, task // strips // parts, 3), task % strips
        length = part_length(tokens, parts)
        before = task // strips % parts * length
        start, tokens = start + before, (tokens - before).min(length)
        size = (tokens > 1).where(tokens + product.TOKEN_PADDING, 1) * (4 * STRIP)
        sums = [scratch + product.SCRATCH + size * index for index in range(matrices)]
        with k.when(tokens > 0):
            for index in range(matrices):
                factor = Factor(*k.load_row(factors, index, len(Factor._fields)))
                bias = k.load(factor.bias + expert * factor.bias_stride + strip * (4 * STRIP), F32.of(STRIP))
                with k.loop(0, size, 4 * STRIP) as offset:
                    k.store(sums[index] + offset, factor.scale.equals(0).where(bias, 0.0))
                k.call_address(
                    tokens.equals(1).where(factor.one, (tokens <= factor.most_few).where(factor.few, factor.many)),
                    factor.strip(expert * strips + strip), factor.panel_bytes,
                    factor.blocks, factor.inputs + start * factor.record, factor.slab_bytes,
                    tokens, sums[index], scratch, 0,
                )  # fmt: skip
                with k.when(factor.scale > 0), k.loop(sums[index], sums[index] + size, 4 * STRIP) as place:
                    scale = k.load(factor.scale + expert * factor.scale_stride + strip * (4 * STRIP), F32.of(STRIP))
                    k.store(place, k.fma(k.load(place, F32.of(STRIP)), scale, bias))
        others = [k.load_row(operands, index, 2) for index in range(epilogue.operands - matrices)]
        with k.loop(0, tokens) as token:
            for row in range(0, STRIP, k.lanes):
                column = (strip * STRIP + row) * 4
                places = [own + (token * STRIP + row) * 4 for own in sums]
                places += [address + (start + token) * step + column for address, step in others]
                y = elementwise.evaluate(k, epilogue, [k.load(place, k.floats) for place in places])
                k.store(out + (start + token) * stride + column, y)
