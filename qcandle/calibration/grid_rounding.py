"""The kernel that rounds one group of columns to a grid's vectors with error compensation. A lane is a row.

The method is BlockLDLQ (Tseng et al., "QuIP#", 2024): eight values are rounded at once, after taking on the errors of
those before them. The nearest vector is found with the diagonal of their own costs, and scales are compared by all
of them.
"""

import numpy as np

from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, Value
from qcandle.quant.formats import GridFormat
from qcandle.quant.grid_search import GridSearch

SCRATCH_VECTORS = 2 * 32 + 4


def shares(costs: np.ndarray) -> np.ndarray:
    """[groups, group, group], for groups whose errors `e` cost `e @ costs @ e`.

    The diagonal blocks of eight by eight are the costs of those values' own misses. To their right is the share of
    each error that a value takes on.
    """
    upper = np.linalg.cholesky(costs.astype(float)).transpose(0, 2, 1)
    table = np.empty(costs.shape, np.float32)
    for own in (slice(at, at + 8) for at in range(0, costs.shape[1], 8)):
        pivots = upper[:, own, own]
        table[:, own] = np.linalg.solve(pivots, upper[:, own])
        table[:, own, own] = pivots.transpose(0, 2, 1) @ pivots
    return table


class _Compensated(GridSearch):
    def __init__(self, k: Machine, format: GridFormat, scratch: Value, shares: Value) -> None:
        super().__init__(k, format, scratch, shares, scratch + 64 * 4 * k.lanes)
        self._shares, self._errors = shares, self.at(scratch, 32)

    def _share(self, row: Value, column: Value) -> Value:
        return self.k.load(self._shares + (row * self.format.group + column) * 4, F32).spread(self.k.lanes)

    def weight(self, index: Value) -> Value:
        return self._share(index, index)

    def wanted(self, first: Value) -> list[Value]:
        k, sums = self.k, [self.k.variable(x) for x in super().wanted(first)]
        with k.loop(first + 8, self.format.group) as done:
            error = k.load(self.at(self._errors, done), k.floats)
            for index, total in enumerate(sums):
                total.value = k.fma(error, self._share(first + index, done), total.value)
        return [total.value for total in sums]

    def cost(self, first: Value, misses: list[Value]) -> Value:
        k, total = self.k, super().cost(first, misses)
        for row in range(1, 8):
            cross = k.zeros()
            for column in range(row):
                cross = k.fma(misses[column], self._share(first + row, first + column), cross)
            total = k.fma(cross, 2.0 * misses[row], total)
        return total

    def rounded(self, first: Value, codes: Value, step: Value) -> None:
        for index, level in enumerate(self.levels(codes)):
            self.k.store(self.at(self._errors, first + index), self.k.fma(level, -step, self.value(first + index)))


@Kernel
def round_group(
    k: Machine, format: GridFormat, /, rows: Value, *,
    values: Value, shares: Value, d: Value, scratch: Value, scales: Value, codes: Value,
) -> None:  # fmt: skip
    """The arguments are as in `rounding.round_group`. Every scale is tried."""
    search = _Compensated(k, format, scratch, shares)
    with k.loop(0, rows, k.lanes) as row:
        with k.loop(0, format.group) as index:
            k.store(search.at(scratch, index), k.load(values + (index * rows + row) * 4, k.floats))
        own_d = k.load(d + row * 4, k.floats)
        scale, words = search.search(own_d, k.zeros(), 1 << format.scales.width)
        k.store(scales + row * 4, scale)
        for place, code, level in search.each(words):
            k.store(codes + rows * place + row, code)
            k.store(values + (rows * place + row) * 4, level * (own_d * format.wide.unit * scale))
