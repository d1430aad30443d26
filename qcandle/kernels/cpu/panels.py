"""Reading repacked weights inside a kernel. A panel is one vector's worth of the rows of a strip.

Weights are [panel of a strip][matrix][strip][block]: a strip's panels lie far apart, because a core reads several
streams from memory faster than one. A block holds each of its scalars for all the lanes, then each of its words.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from qcandle.jit.isa import Isa, Machine
from qcandle.jit.vector import F32, I8, I16, I32, Type, Value
from qcandle.kernels.layout import SLAB, Term, layout_of
from qcandle.quant.formats import BF16, BlockFormat, FloatFormat
from qcandle.quant.formats import F32 as FLOAT32


def combine(terms: list[Term], word: Callable[[int], Value]) -> Value:
    shifted = ((word(t.word) << t.shift if t.shift >= 0 else word(t.word) >> -t.shift) & t.mask for t in terms)
    return functools.reduce(operator.or_, shifted)


@dataclass(frozen=True)
class Encoding:
    """The form in which a format wants its inputs. Matrices with equal encodings share them.

    Inputs are [slab][token][block]. A float block is its 32 values. An integer block is:

    - the values as int8, then their float32 scale;
    - if `zero`, for each `span` of values, the sum that a dot product starts from: -zero times the values' sum;
    - if `summed`, what minimums multiply: the int16 sum of each group, or the block's scaled sum if it is one group.
    """

    block: int
    integer: bool = False
    zero: int = 0  # the dot product takes level + zero
    span: int = 0  # values that it can sum without overflow, within one group
    summed: int = 0  # values per group

    @property
    def starts(self) -> int:
        return self.block + 4

    @property
    def sums(self) -> int:
        return self.starts + (4 * self.block // self.span if self.zero else 0)

    @property
    def size(self) -> int:
        if not self.integer:
            return 4 * self.block
        return self.sums + (max(4, 2 * self.block // self.summed) if self.summed else 0)

    @property
    def record(self) -> int:
        """Bytes of one token in one slab."""
        return SLAB // self.block * self.size


def takes_signed_codes(format: BlockFormat, isa: Isa) -> bool:
    """Only VNNI can multiply unsigned codes of all eight bits."""
    return max(format.levels) - min(format.levels) > 127 and isa.dot != "vnni"


@functools.cache
def encoding_for(format: FloatFormat | BlockFormat, isa: Isa) -> Encoding:
    if isinstance(format, FloatFormat):
        return Encoding(32)
    signed, span = takes_signed_codes(format, isa), min(format.group, 32)
    if isa.dot == "pairs" and not signed:  # each int16 sums half a span; it may wrap on the way, but not at the end
        while max(map(abs, format.levels)) * 127 * span // 2 > 32767:
            span //= 2
    zero = 0 if signed else -min(format.levels)
    return Encoding(format.block, True, zero, span, 0 if format.m is None else format.group)


class Panel:
    """One block of a panel, at its stored width. Each vector starts at lane `row`."""

    def __init__(self, k: Machine, format: FloatFormat | BlockFormat, block: Value, row: Value | int = 0) -> None:
        self.k, self.format, self.layout = k, format, layout_of(format)
        self._block, self._row = block, row
        self._words = block + row * 4 + k.lanes * self.layout.head

    def _scalar(self, index: int | Value, kind: Type) -> Value:
        return self.k.load(self._block + (self._row + index * self.k.lanes) * (kind.bits // 8), kind.of(self.k.lanes))

    def _read(self, terms: list[Term], later: int | Value = 0) -> Value:
        first = self._words + later * (4 * self.k.lanes)
        return combine(terms, lambda word: self.k.load(first + word * 4 * self.k.lanes, self.k.ints))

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
        d = self.k.from_half(self._scalar(0, I16))
        return d if self._blocks.unit == 1 else d * self._blocks.unit

    def m(self) -> Value:
        """With the sign that makes it an offset."""
        m = self.k.from_half(self._scalar(1, I16))
        return -m if self._blocks.mins else m

    def codes(self, run: int | Value, quad: int, zero: int) -> Value:
        """Four levels per lane, each plus `zero`, as bytes. `zero` is 0 or the one that makes them unsigned."""
        format, stored = self._blocks, self._read(self.layout.quad(quad), run * self._blocks.codes.width)
        if format.table:
            return self.k.lookup(tuple(level + zero for level in format.table), stored)
        if format.codes.signed:
            return stored ^ 0x80808080 if zero else stored
        return stored if zero == format.codes.zero else (stored.view(I8) - format.codes.zero).view(I32)

    def scale(self, group: int) -> Value:
        field, stored = self._blocks.scales, self._read(self.layout.scale(group))
        assert field
        if field.e4m3:
            bits = stored.equals(0x7F).where(0, stored) & 0x7F
            return (bits < 8).where(bits, (bits & 7 | 8) << (bits >> 3) >> 1)
        return (stored << 24).shift_signed(24) if field.signed else stored - field.zero

    def minimum(self, group: int, count: int = 1) -> Value:
        return self._read(self.layout.minimum(group, count))
