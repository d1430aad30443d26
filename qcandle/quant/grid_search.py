"""Kernel code that rounds a group of values to a grid's vectors. Each vector lane works on a group of its own.

A group tries several of its integer scales. For each, every eight values take their signs, and then the grid's
nearest vector under the weighted squared error. That search is exact, and has no branches or lists of neighbours: the
Viterbi algorithm runs on the grid's minimal trellis, in which vectors share their beginnings and their ends. The
trellis is built at compile time, and becomes straight-line additions and minimums. Where signs must have even parity,
the one to flip is chosen beforehand, since trying a second gained nothing.

Eight codes travel as the nibbles of one word, as in the format's wide form: a sign bit over a level's index.
"""

import functools
import operator
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I8, I32, Value
from qcandle.quant import grids
from qcandle.quant.formats import GridFormat
from qcandle.quant.search import Best, ratio

_KEY_BITS = 13  # a path's metric is its cost above its vector's key, so the least one names the vector
_SIGNS = 0x88888888


def nearest_vector(k: Machine, format: GridFormat, targets: list[Value], weights: list[Value]) -> Value:
    """The codes, without signs, of the vector whose levels have the least weighted squared distance from `targets`."""
    grid, places = grids.grid(format), grids.place_values(format).tolist()
    levels = format.wide.levels[: places[1]]
    worst = k.zeros()
    for target, weight in zip(targets, weights, strict=True):
        farthest = (target - levels[0]).max(levels[-1] - target)
        worst = k.fma(farthest * farthest, weight, worst)
    unit = ratio(0.99 * 2 ** (31 - _KEY_BITS), worst)  # no sum can overflow
    weights = [weight * unit for weight in weights]

    @functools.cache
    def branch(position: int, code: int) -> Value:
        miss = targets[position] - levels[code]
        return k.round_to_int(miss * miss * weights[position]) << _KEY_BITS | code * places[position]

    @functools.cache
    def least(endings: tuple[tuple[int, ...], ...]) -> Value:
        """Of a state of the trellis, which is the sorted ways in which a vector can go on."""
        position, paths = len(targets) - len(endings[0]), []
        for code, members in groupby(endings, lambda ending: ending[0]):
            rests = tuple(ending[1:] for ending in members)
            paths.append(least(rests) + branch(position, code) if rests[0] else branch(position, code))
        return functools.reduce(Value.min, paths)

    key = least(tuple(sorted(map(tuple, grid.tolist())))) & (1 << _KEY_BITS) - 1
    return k.gather(grids.nibbles(grid)[grids.indices_by_key(format)], key)


class GridSearch:
    """Minimizes the weighted squared error. `first` is always the index in the group of the first of eight values."""

    def __init__(self, k: Machine, format: GridFormat, values: Value, weights: Value, spare: Value) -> None:
        """The addresses of a vector for each value, of one for each weight, and of room for four more."""
        self.k, self.format, self._values, self._weights, self._words = k, format, values, weights, spare
        self._shifted = format.signs.width == 1  # a sign bit moves the levels down, and does not mirror them

    def at(self, array: Value, index: Value | int) -> Value:
        return array + index * (4 * self.k.lanes)

    def value(self, index: Value) -> Value:
        return self.k.load(self.at(self._values, index), self.k.floats)

    def weight(self, index: Value) -> Value:
        return self.k.load(self.at(self._weights, index), self.k.floats)

    def wanted(self, first: Value) -> list[Value]:
        """What eight values should be rounded to."""
        return [self.value(first + index) for index in range(8)]

    def cost(self, first: Value, misses: list[Value]) -> Value:
        total = self.k.zeros()
        for index, miss in enumerate(misses):
            total = self.k.fma(miss * miss, self.weight(first + index), total)
        return total

    def rounded(self, first: Value, codes: Value, step: Value) -> None:
        """Called once eight values have their codes. They get them from the last eight to the first."""

    def levels(self, codes: Value) -> list[Value]:
        even, odd = (self.k.lookup(self.format.wide.levels, part & 0x0F0F0F0F) for part in (codes, codes >> 4))
        return [(part << 24 - 8 * byte).shift_signed(24).to(F32) for byte in range(4) for part in (even, odd)]

    def estimate(self) -> Value:
        """About the best `d * scale`. It gives the grid the values' root mean square, unless that clips too much."""
        k, levels = self.k, np.multiply(self.format.wide.levels, self.format.wide.unit)
        power, mass, peak = (k.variable(k.zeros()) for _ in range(3))
        with k.loop(0, self.format.group) as index:
            x, weight = self.value(index), self.weight(index)
            power.value, mass.value = k.fma(x * x, weight, power.value), mass.value + weight
            peak.value = abs(x).max(peak.value)
        own_power = float(np.square(levels[grids.grid(self.format)]).mean())
        reach = 0.32 * self.format.bits_per_weight  # of the top level, as a share of the peak: coarse grids clip more
        return ratio(power.value, mass.value * own_power).sqrt().max(peak.value * (reach / float(levels.max())))

    def _signs(self, scaled: list[Value], weights: list[Value]) -> Value:
        """The sign bits of eight codes. To make their parity even, the value that loses least takes the wrong one."""
        signs = functools.reduce(operator.or_, (x.view(I32) >> 31 << 4 * index + 3 for index, x in enumerate(scaled)))
        if self.format.signs.width == 8:
            return signs
        gap = 2.0 * self.format.wide.levels[0]
        losses = (weight * abs(x) * (abs(x).max(gap) + gap) for x, weight in zip(scaled, weights, strict=True))
        cheapest = functools.reduce(Value.min, (loss.view(I32) & ~7 | index for index, loss in enumerate(losses))) & 7
        odd = (signs >> 3) * 0x11111111 >> 25 & 8  # the product sums the nibbles in the top one
        return signs ^ odd << 4 * cheapest

    def _codes(self, scaled: list[Value], weights: list[Value], shift: Value) -> Value:
        k, levels = self.k, self.format.wide.levels
        if self._shifted:
            codes = k.typed(k.ints, shift.to(I32) * _SIGNS)
            targets = [x + shift.to(F32) * (levels[0] - levels[8]) for x in scaled]
        else:
            codes = self._signs(scaled, weights)
            targets = [(x.view(I32) ^ codes << 28 - 4 * index & 1 << 31).view(F32) for index, x in enumerate(scaled)]
        width = self.format.block // self.format.indices.count
        for start in range(0, 8, width):
            part = slice(start, start + width)
            codes |= nearest_vector(k, self.format, targets[part], weights[part]) << 4 * start
        return codes

    def _round(self, step: Value, shifts: tuple[Value | int, Value | int]) -> Value:
        """Leaves the codes in the spare room, and returns their cost. Each eight take the best of a range of shifts."""
        k, inverse, total = self.k, ratio(1.0, step), self.k.variable(self.k.zeros())
        with k.loop(0, self.format.group, 8) as done:
            first = self.format.group - 8 - done
            wanted, best = self.wanted(first), Best(k, k.constant(k.ints, 0))
            with k.loop(*shifts) as shift:
                codes = self._codes([x * inverse for x in wanted], [self.weight(first + i) for i in range(8)], shift)
                misses = [k.fma(level, -step, x) for level, x in zip(self.levels(codes), wanted, strict=True)]
                best.offer(self.cost(first, misses), codes)
            k.store(self.at(self._words, first // 8), best.values[0])
            self.rounded(first, best.values[0], step)
            total.value += best.error
        return total.value

    def search(self, d: Value, estimate: Value, trials: int) -> tuple[Value, list[Value]]:
        """The best of the `trials` scales that are nearest to `estimate / d`, and its words of codes."""
        k, format, words = self.k, self.format, range(self.format.group // 8)
        start = ((ratio(estimate, d) - trials) * 0.5).max(0.0).min((1 << format.scales.width) - trials)
        lowest, shifts = 2.0 * k.round(start) + 1.0, 2 if self._shifted else 1
        shared = format.block // format.signs.count > 8  # the whole group has one shift
        best = Best(k, lowest, *(k.constant(k.ints, 0) for _ in words))
        with k.loop(0, trials) as trial, k.loop(0, shifts if shared else 1) as shift:
            scale = lowest + 2.0 * trial.to(F32)
            cost = self._round(d * format.wide.unit * scale, (shift, shift + 1) if shared else (0, shifts))
            best.offer(cost, scale, *(k.load(self.at(self._words, word), k.ints) for word in words))
        scale, *codes = best.values
        return scale, codes

    def each(self, words: list[Value]) -> Iterator[tuple[int, Value, Value]]:
        """Each value's index, its code as a byte, and its level."""
        for word, codes in enumerate(words):
            for index, level in enumerate(self.levels(codes)):
                yield 8 * word + index, (codes >> 4 * index & 15).to(I8), level
