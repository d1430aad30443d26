"""The kernel that chooses a grid format's scales and codes. Each vector lane works on a block of its own.

A first `d` follows from the group that needs the largest step. Each group then tries half of its integer scales, and
`d` is fitted to the codes by least squares. Unlike in `search.py`, large values get no extra weight. With so few bits
that raised the KL divergence, as did stretching `d` to undo the shrinkage of a least-squares fit.
"""

from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Machine
from qcandle.jit.vector import I16, Value
from qcandle.quant.formats import GridFormat
from qcandle.quant.grid_search import GridSearch
from qcandle.quant.search import Search, ratio

_HEADROOM = 1.1  # lets the largest group try scales above its estimate


@Kernel
def fit_blocks(
    k: Machine, format: GridFormat, /, count: Value, *,
    values: Value, importance: Value, row_blocks: Value, scratch: Value, stride: Value,
    d: Value, m: Value, scales: Value, mins: Value, codes: Value,
) -> None:  # fmt: skip
    """The arguments are those of `search.fit_blocks`. There are no minimums to write."""
    block, choices = Search(k, format.wide, scratch), 1 << format.scales.width

    def search_in(group: Value) -> GridSearch:
        x, weights = (block.slot(name, group * format.group) for name in ("x", "weight"))
        return GridSearch(k, format, x, weights, block.slot("min", group * 0))

    with k.loop(0, count, k.lanes) as first:
        block.load(first, count, values, importance, row_blocks)
        largest = k.variable(k.zeros())
        with k.loop(0, block.groups) as group:
            k.store(block.slot("step", group), estimate := search_in(group).estimate())
            largest.value = estimate.max(largest.value)

        trial_d = largest.value * (_HEADROOM / (2 * choices - 1))
        xq, qq = k.variable(k.zeros()), k.variable(k.zeros())
        with k.loop(0, block.groups) as group:
            search = search_in(group)
            scale, words = search.search(trial_d, block.get("step", group), choices // 2)
            k.store(scales + (group * stride + first) * 2, k.round_to_int(scale).to(I16))
            for index, code, level in search.each(words):
                place = group * format.group + index
                k.store(codes + place * stride + first, code)
                x, weight, q = block.get("x", place), block.get("weight", place), level * scale
                xq.value, qq.value = k.fma(weight * q, x, xq.value), k.fma(weight * q, q, qq.value)
        k.store(d + first * 4, block.half(ratio(xq.value, qq.value) / format.wide.unit))
