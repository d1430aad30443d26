"""The kernel that rounds one group of columns with error compensation. Each vector lane works on a row of its own.

A trial lays the levels over the group's values in one way, and rounds the values from the last to the first, each
after taking on the errors of those before it. Its cost is the error that remains in the matrix's output. The scale is
thus chosen for the codes that it really gets, which a search made beforehand cannot do.
"""

import numpy as np

from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I8, I32, Value
from qcandle.quant.formats import BlockFormat
from qcandle.quant.search import Best, Search, larger, ratio


def trials(format: BlockFormat) -> np.ndarray:
    """float32 [trials, 3]: the two numbers that `Group.lay_out` reads, and 1 if they add to the best's so far.

    The last trial, whose result is kept, repeats the best.
    """
    if format.d_kind == "e8m0":
        rows = [(1 / 4, 0.0, 0), (1 / 8, 0.0, 0), (1 / 16, 0.0, 0)]
    elif format.m is not None:
        margins = np.linspace(-0.4, 0.7, 5)
        rows = [(a, b, 0) for a in margins for b in margins]
        for reach in (0.14, 0.07):
            rows += [(a * reach, b * reach, 1) for a in (-1, 0, 1) for b in (-1, 0, 1) if a or b]
    else:
        low, high = max(min(format.levels), -127), max(format.levels)
        ends = (low, high) if format.table or high < 4 else (low,)
        stretches = 1 + np.linspace(-0.14, 0.22, 32 // len(ends)) * (16 / len(format.levels)) ** 0.5
        rows = [(1 / (end * stretch), 0.0, 0) for end in ends for stretch in stretches]
    return np.array([*rows, (0, 0, 1)], np.float32)


def shares(lower: np.ndarray) -> np.ndarray:
    """[groups, group, group], from the Cholesky factors of the groups' costs.

    Above the diagonal is the share of each error that a value takes on, and on it the weight of its own miss.
    """
    pivots, places = lower.diagonal(axis1=1, axis2=2), range(lower.shape[1])
    table = np.ascontiguousarray(lower.transpose(0, 2, 1) / pivots[:, :, None])
    table[:, places, places] = np.square(pivots)
    return table


class Group:
    def __init__(self, k: Machine, format: BlockFormat, values: Value, shares: Value, d: Value, m: Value) -> None:
        self.k, self.format, self.values, self.shares, self.d, self.m = k, format, values, shares, d, m
        self.search = Search(k, format, values)
        self.least = self.most = self.value(0)
        for index in range(1, format.group):
            self.least, self.most = self.value(index).min(self.least), self.value(index).max(self.most)

    def value(self, index: int) -> Value:
        return self.k.load(self.values + index * 4 * self.k.lanes, self.k.floats)

    def lay_out(self, a: Value, b: Value) -> tuple[Value, Value]:
        """A scale and a minimum that the format can store: float16 values, or multiples of the block's `d` and `m`.

        With a minimum, the extremes lie `a` and `b` levels beyond the ends. Without, the step is `a` times the peak.
        """
        k, format, peak = self.k, self.format, larger(self.least, self.most)
        if format.d_kind == "e8m0":
            return (peak.view(I32) & 0x7F800000).view(F32).max(2.0**-100) * a, k.zeros()
        step, offset = peak * a, k.zeros()
        if format.m is not None:
            least = self.least.min(0.0) if format.mins else self.least
            step = (self.most - least) / (a + b + self.search.high)
            offset = k.fma(step, a, least)
        if not format.scales:
            return self.search.half(step), self.search.half(offset)
        low, high = format.scales.range
        return k.round(ratio(step, self.d).max(low).min(high)), k.round(ratio(-offset, self.m).max(0.0).min(high))

    def round(self, scale: Value, minimum: Value) -> tuple[Value, list[Value], list[Value]]:
        """The cost, and each value in steps before it was rounded and as it is stored."""
        k, size = self.k, self.format.group
        step, offset = (self.d * scale, -self.m * minimum) if self.format.scales else (scale, minimum)
        inverse, cost = ratio(1.0, step), k.zeros()
        errors, scaled, stored = dict[int, Value](), list[Value](), list[Value]()
        for index in reversed(range(size)):
            x = self.value(index) if self.format.m is None else self.value(index) - offset
            sums = [x, k.zeros()]  # two chains, for speed
            for done, error in errors.items():
                sums[done & 1] = k.fma(error, k.load(self.shares + 4 * (index * size + done), F32), sums[done & 1])
            wanted = sums[0] + sums[1]
            scaled.insert(0, wanted * inverse)
            rounded = self.search.nearest(scaled[0]) * step
            stored.insert(0, rounded + offset)
            errors[index], miss = x - rounded, wanted - rounded
            cost = k.fma(miss * miss, k.load(self.shares + 4 * (index * size + index), F32), cost)
        return cost, scaled, stored


@Kernel
def round_group(
    k: Machine, format: BlockFormat, /, rows: Value, *,
    values: Value, shares: Value, d: Value, m: Value, trials: Value, trial_count: Value, scratch: Value,
    scales: Value, mins: Value, codes: Value,
) -> None:  # fmt: skip
    """`values` and `codes` are [group, rows], and `values` are replaced by what is stored. `rows` fills whole vectors.

    `shares` is one group's. `d`, `m`, `scales` and `mins` are float32 [rows].
    """
    with k.loop(0, rows, k.lanes) as row:
        with k.loop(0, format.group) as index:  # side by side, since rows that far apart evict each other
            k.store(scratch + index * (4 * k.lanes), k.load(values + (index * rows + row) * 4, k.floats))
        group = Group(k, format, scratch, shares, k.load(d + row * 4, k.floats), k.load(m + row * 4, k.floats))
        best = Best(k, k.zeros(), k.zeros())
        with k.loop(0, trial_count) as trial:
            *numbers, relative = (k.load(trials + trial * 12 + 4 * place, F32) for place in range(3))
            tried = [k.fma(relative, kept, number) for kept, number in zip(best.values, numbers, strict=True)]
            scale, minimum = group.lay_out(*tried)
            cost, scaled, stored = group.round(scale, minimum)
            best.offer(cost, *tried)
            with k.when(trial.equals(trial_count - 1)):
                k.store(scales + row * 4, scale)
                k.store(mins + row * 4, minimum)
                for place in range(format.group):
                    code = group.search.nearest(scaled[place], as_code=True)
                    k.store(codes + rows * place + row, k.round_to_int(code).to(I8))
                    k.store(values + (rows * place + row) * 4, stored[place])
