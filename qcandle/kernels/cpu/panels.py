"""Reading repacked weights inside a kernel. A panel is one vector's worth of the rows of a strip.

Weights are [panel of a strip][matrix][strip][block]: a strip's panels lie far apart, because a core reads several
streams from memory faster than one. A block holds each of its scalars for all the lanes, then each of its words.
"""

import functools
import operator
from collections.abc import Callable

from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I8, I16, I32, Type, Value
from qcandle.kernels.layout import Arrangement, Term, layout_of
from qcandle.quant.formats import BF16, BlockFormat, FloatFormat
from qcandle.quant.formats import F32 as FLOAT32


def combine(terms: list[Term], word: Callable[[int], Value]) -> Value:
    shifted = ((word(t.word) << t.shift if t.shift >= 0 else word(t.word) >> -t.shift) & t.mask for t in terms)
    return functools.reduce(operator.or_, shifted)


class Panel:
    """One block of a panel, at its stored width. Each vector starts at lane `row`."""

    def __init__(
        self, k: Machine, format: FloatFormat | BlockFormat, block: Value, row: Value | int, layout: Arrangement
    ) -> None:
        self.k, self.format, self._block, self._row = k, format, block, row
        self._words = block + row * 4 + k.lanes * layout.head

    def _scalar(self, index: int | Value, kind: Type) -> Value:
        return self.k.load(self._block + (self._row + index * self.k.lanes) * (kind.bits // 8), kind.of(self.k.lanes))

    def _word(self, index: int, later: int | Value = 0) -> Value:
        return self.k.load(self._words + later * (4 * self.k.lanes) + index * 4 * self.k.lanes, self.k.ints)

    def _read(self, terms: list[Term], later: int | Value = 0) -> Value:
        return combine(terms, lambda word: self._word(word, later))

    def _half_d(self) -> Value:
        return self._scalar(0, I16)

    def _stored_codes(self, run: int | Value, quad: int) -> Value:
        return self._read(layout_of(self.format).quad(quad), run * self._blocks.codes.width)

    @property
    def _blocks(self) -> BlockFormat:
        assert isinstance(self.format, BlockFormat)
        return self.format

    def column(self, index: int | Value) -> Value:
        """Of a float format."""
        if self.format is FLOAT32:
            return self._scalar(index, F32)
        bits = self._scalar(index, I16)
        return (bits.to(I32, unsigned=True) << 16).view(F32) if self.format is BF16 else self.k.from_half(bits)

    def d(self) -> Value:
        if self._blocks.d_kind == "none":
            return self.k.constant(self.k.floats, self._blocks.unit)
        if self._blocks.d_kind == "e8m0":
            power = self._scalar(0, I8).to(I32, unsigned=True)
            return (power < 2).where(power + 1 << 21, power - 1 << 23).view(F32)
        d = self.k.from_half(self._half_d())
        return d if self._blocks.unit == 1 else d * self._blocks.unit

    def m(self) -> Value:
        """With the sign that makes it an offset."""
        m = self.k.from_half(self._scalar(1, I16))
        return -m if self._blocks.mins else m

    def codes(self, run: int | Value, quad: int, zero: int) -> Value:
        """Four levels per lane, each plus `zero`, as bytes. `zero` is 0 or the one that makes them unsigned."""
        format, stored = self._blocks, self._stored_codes(run, quad)
        if format.table:
            return self.k.lookup(tuple(level + zero for level in format.table), stored)
        if format.codes.signed:
            return stored ^ 0x80808080 if zero else stored
        return stored if zero == format.codes.zero else (stored.view(I8) - format.codes.zero).view(I32)

    def scale(self, group: int) -> Value:
        field, stored = self._blocks.scales, self._read(layout_of(self.format).scale(group))
        assert field
        if field.e4m3:
            bits = stored.equals(0x7F).where(0, stored) & 0x7F
            return (bits < 8).where(bits, (bits & 7 | 8) << (bits >> 3) >> 1)
        return (stored << 24).shift_signed(24) if field.signed else stored - field.zero

    def minimum(self, group: int, count: int = 1) -> Value:
        return self._read(layout_of(self.format).minimum(group, count))
