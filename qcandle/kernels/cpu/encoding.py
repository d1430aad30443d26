"""The form in which a product wants its inputs, and rounding a block of them to it."""

import functools
from dataclasses import dataclass

from qcandle.jit.isa import Isa, Machine
from qcandle.jit.vector import F32, I8, I16, I32, Value
from qcandle.kernels.layout import SLAB
from qcandle.quant.formats import BlockFormat, FloatFormat, GridFormat, HeldFormat, running_form

_LARGEST_CODE = 15  # that Winograd's inner product adds to an input


@dataclass(frozen=True)
class Encoding:
    """Matrices with equal encodings share their inputs.

    Inputs are [slab][token][block]. A float block is its 32 values. An integer block is:

    - the values as int8, then their float32 scale;
    - if `zero`, for each `span` of values, the sum that a dot product starts from: -zero times the values' sum;
    - if `winograd`, for each span, the sum that `dots.winograd` starts from;
    - if `summed`, what minimums multiply: the int16 sum of each group, or the block's scaled sum if it is one group.
    """

    block: int
    integer: bool = False
    zero: int = 0  # the dot product takes level + zero
    span: int = 0  # values that it can sum without overflow, within one group
    summed: int = 0  # values per group
    winograd: int = 0  # pairs of quads at the start of a span that take one multiplication, not two
    transposed: bool = False  # the values come in the order of `transposed`

    @property
    def limits(self) -> tuple[int, int]:
        """Of the values. Where they differ, the scale's sign puts the block's peak on the longer side."""
        return (-128, 127 - _LARGEST_CODE) if self.winograd else (-127, 127)

    @property
    def starts(self) -> int:
        return self.block + 4

    @property
    def winograd_starts(self) -> int:
        return self.starts + (4 * self.block // self.span if self.zero else 0)

    @property
    def sums(self) -> int:
        return self.winograd_starts + (4 * self.block // self.span if self.winograd else 0)

    @property
    def size(self) -> int:
        if not self.integer:
            return 4 * self.block
        return self.sums + (max(4, 2 * self.block // self.summed) if self.summed else 0)

    @property
    def record(self) -> int:
        """Bytes of one token in one slab."""
        return SLAB // self.block * self.size


def transposed(values: Value) -> Value:
    """Each 16 lanes, as a 4 x 4 matrix. That is how `compact.GridPanel` orders columns."""
    return values.pick(lane & ~15 | lane % 4 * 4 + lane % 16 // 4 for lane in range(values.type.lanes))


def takes_signed_codes(format: BlockFormat, isa: Isa) -> bool:
    """Only VNNI can multiply unsigned codes of all eight bits."""
    return max(format.levels) - min(format.levels) > 127 and isa.dot != "vnni"


@functools.cache
def encoding_for(held: HeldFormat, isa: Isa) -> Encoding:
    format = running_form(held)
    if isinstance(format, FloatFormat):
        return Encoding(32)
    signed, span = takes_signed_codes(format, isa), min(format.group, 32)
    if isa.dot == "pairs" and not signed:  # each int16 sums half a span; it may wrap on the way, but not at the end
        while max(map(abs, format.levels)) * 127 * span // 2 > 32767:
            span //= 2
    zero = 0 if signed else -min(format.levels)
    small = isa.many == "winograd" and max(format.levels) + zero <= _LARGEST_CODE
    pairs = span // 4 * 3 // 8 if small else 0  # three quads in four keep the adders and the multipliers equally busy
    return Encoding(
        format.block, True, zero, span, 0 if format.m is None else format.group, pairs, isinstance(held, GridFormat)
    )


def _scale(k: Machine, encoding: Encoding, source: Value) -> tuple[Value, Value]:
    """And its inverse. Sizes are compared as integers, so that NaN is the largest and reaches the scale."""
    low, high = encoding.limits
    peaks = [k.variable(k.constant(I32.of(32), 0)) for _ in {-low, high}]
    with k.loop(0, encoding.block, 32) as column:
        bits = k.load(source + column * 4, I32.of(32))
        for peak, sizes in zip(peaks, (bits, bits ^ 1 << 31) if len(peaks) == 2 else [bits & 0x7FFFFFFF], strict=True):
            peak.value = peak.value.max(sizes)
    if len(peaks) == 1:
        largest = peaks[0].value.fold(Value.max).view(F32)
        return largest / float(high), float(high) / largest.max(1e-30)
    above, below = (peak.value.fold(Value.max) for peak in peaks)
    step = (above.min(below).view(F32) / float(high)).max(above.max(below).view(F32) / float(-low))
    sign = (above > below).where(-1.0, 1.0)
    return sign * step, sign / step.max(1e-32)


def _winograd_terms(encoding: Encoding, codes: Value) -> list[Value]:
    """For each span of 32 values, what the inputs alone add to `dots.winograd`."""
    firsts = [-(lane % 8 < 4 and lane % encoding.span < 8 * encoding.winograd) for lane in range(32)]
    products = (codes.pick(lane ^ 4 for lane in range(32)) + 128) * codes & codes.code.constant(codes.type, firsts)
    return [products.pick(range(start, start + encoding.span)).fold() for start in range(0, 32, encoding.span)]


def encode_integers(k: Machine, encoding: Encoding, source: Value, target: Value) -> None:
    """One block."""
    scale, inverse = _scale(k, encoding, source)
    k.store(target + encoding.block, scale)
    with k.loop(0, encoding.block, 32) as column:
        codes = k.round_to_int(k.load(source + column * 4, F32.of(32)) * inverse).max(-128).min(encoding.limits[1])
        k.store(target + column, transposed(codes.to(I8)) if encoding.transposed else codes.to(I8))
        pairs = k.load(target + column, I16.of(16))
        pairs = (pairs << 8).shift_signed(8) + pairs.shift_signed(8)

        def sums(span: int, lanes: int) -> list[Value]:
            return [pairs.pick(range(start, start + span // 2)).fold(lanes=lanes) for start in range(0, 16, span // 2)]

        narrow, place = k.isa.dot == "pairs", target + column // encoding.span * 4
        totals = sums(encoding.span, 2 if narrow else 1)
        starts = [(total if narrow else total.to(I32)) * -encoding.zero for total in totals]
        for index, start in enumerate(starts if encoding.zero else ()):
            k.store(place + 4 * index + encoding.starts, start)
        for index, term in enumerate(_winograd_terms(encoding, codes) if encoding.winograd else ()):
            k.store(place + 4 * index + encoding.winograd_starts, starts[index] - term)
        if encoding.summed == encoding.block:
            k.store(target + encoding.sums, sums(32, 1)[0].to(F32) * scale)
        elif encoding.summed:
            for index, total in enumerate(sums(encoding.summed, 1)):
                k.store(target + (column // encoding.summed + index) * 2 + encoding.sums, total)
