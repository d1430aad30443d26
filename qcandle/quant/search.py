"""The kernel that chooses a block's scales and codes. Each vector lane works on a block of its own.

Every group first gets its best real step and offset: many ways to lay the levels over its values are tried, and each
is corrected by least squares. Where groups have integer scales, the best integers near those follow, and then the
block's `d` and `m` are fitted to them. The error is weighted towards large values, which matter more to a model than
their share of the squared error suggests.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I8, I16, I32, Operand, Value
from qcandle.quant import level_table
from qcandle.quant.formats import BlockFormat

SCRATCH_VECTORS = 2 * 256 + 4 * 16


class Sums(NamedTuple):
    """Weighted sums over a group of: 1, the level, its square, the residual, level * residual, and residual squared."""

    w: Value
    q: Value
    qq: Value
    r: Value
    qr: Value
    rr: Value


class Best:
    """The candidate with the least error so far, in each lane."""

    def __init__(self, k: Machine, *first: Value) -> None:
        self._error, self._kept = k.variable(k.zeros() + float("inf")), [k.variable(value) for value in first]

    def offer(self, error: Value, *candidate: Value) -> None:
        better = error < self._error.value
        for variable, value in zip((self._error, *self._kept), (error, *candidate), strict=True):
            variable.value = better.where(value, variable.value)

    @property
    def error(self) -> Value:
        return self._error.value

    @property
    def values(self) -> list[Value]:
        return [variable.value for variable in self._kept]


def ratio(a: Operand, b: Value) -> Value:
    return (abs(b) > 1e-35).where(a / b, 0.0)


def larger(a: Value, b: Value) -> Value:
    return (abs(a) > abs(b)).where(a, b)


class Search:
    def __init__(self, k: Machine, format: BlockFormat, scratch: Value) -> None:
        self.k, self.format, self.groups = k, format, format.block // format.group
        self.low, self.high = max(min(format.levels), -127), max(format.levels)  # some kernels cannot negate -128
        self._scratch = scratch

    def slot(self, name: str, index: Value) -> Value:
        """The address of an entry of one of the arrays in scratch memory."""
        start = {"x": 0, "weight": 256, "step": 512, "offset": 528, "scale": 544, "min": 560}[name]
        return self._scratch + (index + start) * (4 * self.k.lanes)

    def get(self, name: str, index: Value) -> Value:
        return self.k.load(self.slot(name, index), self.k.floats)

    @contextmanager
    def members(self, group: Value) -> Iterator[Value]:
        with self.k.loop(group * self.format.group, (group + 1) * self.format.group) as index:
            yield index

    def load(self, first: Value, count: Value, values: Value, importance: Value, row_blocks: Value) -> None:
        """Fills "x" and "weight" with a block for each lane, from `first` on."""
        k, block_bytes = self.k, 4 * self.format.block
        blocks = [(first + lane).min(count - 1) for lane in range(k.lanes)]
        for name, rows in (
            ("x", [values + block * block_bytes for block in blocks]),
            ("weight", [importance + block % row_blocks * block_bytes for block in blocks]),
        ):
            with k.loop(0, self.format.block) as index:
                k.store(self.slot(name, index), k.vector([k.load(row + index * 4, F32) for row in rows]))

    def nearest(self, scaled: Value, as_code: bool = False) -> Value:
        """The level nearest to `scaled`, or its code, as a float."""
        if self.format.table:
            return level_table.nearest(self.k, self.format.table, scaled, as_code)
        level = self.k.round(scaled.max(self.low).min(self.high))
        return level + self.format.codes.zero if as_code else level

    def measure(self, group: Value, step: Value, offset: Value) -> Sums:
        k, inverse = self.k, ratio(1.0, step)
        totals = [k.variable(k.zeros()) for _ in Sums._fields]
        with self.members(group) as index:
            x, weight = self.get("x", index), self.get("weight", index)
            x = x if self.format.m is None else x - offset
            level = self.nearest(x * inverse)
            residual = k.fma(level, -step, x)
            wq, wr = weight * level, weight * residual
            one = k.zeros() + 1.0
            terms = (weight, one), (wq, one), (wq, level), (wr, one), (wq, residual), (wr, residual)
            for total, (a, b) in zip(totals, terms, strict=True):
                total.value = k.fma(a, b, total.value)
        return Sums(*(total.value for total in totals))

    def corrected(self, sums: Sums, step: Value, offset: Value) -> tuple[Value, Value, Value]:
        """The error, step and offset of the least-squares fit that keeps the levels."""
        if self.format.m is None:  # apart, so that the sums that it does not need are never computed
            stretch = ratio(sums.qr, sums.qq)
            return sums.rr - stretch * sums.qr, step + stretch, offset
        determinant = sums.w * sums.qq - sums.q * sums.q
        shift = (determinant > sums.w * sums.qq * 1e-5).where((sums.qq * sums.r - sums.q * sums.qr) / determinant, 0.0)
        if self.format.mins:
            shift = shift.min(-offset)  # these formats can only subtract
        stretch = ratio(sums.qr - shift * sums.q, sums.qq)
        gain = stretch * (sums.qr - shift * sums.q) + shift * (2.0 * sums.r - shift * sums.w)
        return sums.rr - gain, step + stretch, offset + shift

    def starts(self, least: Value, most: Value, stretch: Value) -> list[tuple[Value, Value]]:
        """Steps and offsets that put a group's extremes `stretch` levels beyond the ends of the range."""
        if self.format.m is not None:
            least = least.min(0.0) if self.format.mins else least
            step = (most - least) / (stretch + self.high)
            return [(step, least), (step, (most - step * self.high).min(0.0 if self.format.mins else most))]
        peak, zero = larger(least, most), self.k.zeros()
        ends = (self.low, self.high) if self.format.table or self.high < 4 else (self.low,)
        return [(peak / (stretch * (1 if end > 0 else -1) + end), zero) for end in ends]

    def fit_group(self, group: Value) -> tuple[Value, Value]:
        k = self.k
        least, most = k.variable(k.zeros() + float("inf")), k.variable(k.zeros() - float("inf"))
        with self.members(group) as index:
            least.value, most.value = self.get("x", index).min(least.value), self.get("x", index).max(most.value)
        if self.format.d_kind == "e8m0":
            return self._fit_power(group, larger(least.value, most.value)), k.zeros()
        best = Best(k, *self.starts(least.value, most.value, k.zeros())[0])
        first, spacing, count = self._stretches()
        with k.loop(0, count) as trial:
            for step, offset in self.starts(least.value, most.value, k.zeros() + trial.to(F32) * spacing + first):
                best.offer(*self.corrected(self.measure(group, step, offset), step, offset))
        best.offer(*self.corrected(self.measure(group, *best.values), *best.values))
        step, offset = best.values
        return step, offset

    def _stretches(self) -> tuple[float, float, int]:
        """The first stretch, their spacing and their number. With many levels it pays to leave some unused."""
        if self.format.table:
            return -9.0, 3.0, 8
        if self.high == 127:
            return -2.0, 1.0, 3
        if self.format.m is not None:
            return (-0.6, 0.3, 5) if self.high < 31 else (-1.2, 0.3, 6)
        return (-0.9, 0.3, 7) if self.high < 15 else (-3.0, 0.3, 12)

    def _fit_power(self, group: Value, peak: Value) -> Value:
        floor = (peak.view(I32) & 0x7F800000).view(F32).max(2.0**-100)
        best = Best(self.k, floor / 8.0)
        for step in (floor / 8.0, floor / 4.0, floor / 16.0):
            best.offer(self.measure(group, step, step).rr, step)
        return best.values[0]

    def half(self, x: Value) -> Value:
        return self.k.from_half(self.k.to_half(x))

    def fit_scales(self) -> tuple[Value, Value]:
        """Fills "scale" and "min" with integers, and returns `d` and `m`."""
        k, format = self.k, self.format
        assert format.scales
        low, high = format.scales.range
        top_step, top_min = k.variable(k.zeros()), k.variable(k.zeros())
        with k.loop(0, self.groups) as group:
            top_step.value = larger(self.get("step", group), top_step.value)
            top_min.value = top_min.value.max(-self.get("offset", group))
        d, m = self.half(top_step.value / (low or high)), self.half(top_min.value / high)
        totals = [k.variable(k.zeros()) for _ in Sums._fields]
        with k.loop(0, self.groups) as group:
            scale, minimum = k.round(ratio(self.get("step", group), d)), k.round(ratio(-self.get("offset", group), m))
            best = Best(k, k.zeros(), k.zeros())
            with k.loop(0, 9 if format.mins else 3) as trial:
                near_scale = (scale + ((trial + 1) % 3 - 1).to(F32)).max(low).min(high)
                near_min = (minimum + ((trial // 3 + 1) % 3 - 1).to(F32)).max(0.0).min(high)
                best.offer(self.measure(group, d * near_scale, -m * near_min).rr, near_scale, near_min)
            scale, minimum = best.values
            k.store(self.slot("scale", group), scale)
            k.store(self.slot("min", group), minimum)
            # In the block's own fit, `d` multiplies scale * level, and `-m` multiplies the group's min.
            factors = minimum * minimum, minimum * scale, scale * scale, minimum, scale, k.zeros() + 1.0
            for total, term, factor in zip(totals, self.measure(group, d * scale, -m * minimum), factors, strict=True):
                total.value = k.fma(term, factor, total.value)
        _, fitted_d, offset = self.corrected(Sums(*(total.value for total in totals)), d, -m)
        return self.half(fitted_d), self.half(-offset)


@Kernel
def fit_blocks(
    k: Machine, format: BlockFormat, /, count: Value, *,
    values: Value, importance: Value, row_blocks: Value, scratch: Value, stride: Value,
    d: Value, m: Value, scales: Value, mins: Value, codes: Value,
) -> None:  # fmt: skip
    """`values` is [count, block] and `importance` [row_blocks, block]. The results are [entries, stride]."""
    search = Search(k, format, scratch)
    with k.loop(0, count, k.lanes) as first:
        search.load(first, count, values, importance, row_blocks)
        with k.loop(0, search.groups) as group:
            squares = k.variable(k.zeros())
            with search.members(group) as index:
                squares.value = k.fma(search.get("x", index), search.get("x", index), squares.value)
            inverse = ratio(1.0, (squares.value / format.group).sqrt())
            with search.members(group) as index:
                emphasis = k.fma(abs(search.get("x", index)), inverse, 1.0)
                k.store(search.slot("weight", index), search.get("weight", index) * emphasis)
            for name, value in zip(("step", "offset"), search.fit_group(group), strict=True):
                k.store(search.slot(name, group), value)

        if format.scales:
            block_d, block_m = search.fit_scales()
        else:
            block_d, block_m = (search.get(name, first * 0) for name in ("step", "offset"))
            if format.d_kind == "f16":
                block_d, block_m = search.half(block_d), search.half(block_m)
        k.store(d + first * 4, block_d)
        k.store(m + first * 4, block_m)

        with k.loop(0, search.groups) as group:
            step, offset = block_d, block_m
            if format.scales:
                step, offset = block_d * search.get("scale", group), -block_m * search.get("min", group)
                for name, out in (("scale", scales), ("min", mins)):
                    k.store(out + (group * stride + first) * 2, k.round_to_int(search.get(name, group)).to(I16))
            inverse = ratio(1.0, step)
            with search.members(group) as index:
                code = search.nearest((search.get("x", index) - offset) * inverse, as_code=True)
                k.store(codes + index * stride + first, k.round_to_int(code).to(I8))
