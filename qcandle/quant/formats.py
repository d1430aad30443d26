"""Every tensor type, declared as data. Packing, dequantizing and the kernels all follow from this file.

A block format stands for `unit * d * scale[group] * level(code) + offset`. The offset is `m` where the block has
one minimum, and `-m * min[group]` where each group has its own.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from qcandle.base.errors import QcandleError


@dataclass(frozen=True)
class Plane:
    """`width` adjacent bits of each element of a field, and the bit of the block at which they start."""

    width: int
    starts: tuple[int, ...]


def plane(offset: int, count: int, width: int, run: int = 1) -> Plane:
    """ggml's usual packing from byte `offset`: `run` bytes fill their low bits, then their next bits, and so on."""
    per_byte = 8 // width
    return Plane(
        width,
        tuple(8 * (offset + i // (run * per_byte) * run + i % run) + i // run % per_byte * width for i in range(count)),
    )


def _at(width: int, *spans: tuple[Iterable[int], int]) -> Plane:
    """A plane given as (bytes, bit within each byte) spans."""
    return Plane(width, tuple(8 * byte + bit for offsets, bit in spans for byte in offsets))


@dataclass(frozen=True)
class Field:
    """Small integers, each spread over `planes` from its low bits up. It means `stored - zero`."""

    planes: tuple[Plane, ...]
    zero: int = 0
    signed: bool = False  # two's complement, which is `stored - zero` with the top bit flipped
    e4m3: bool = False  # an unsigned 8-bit float, which means the integer that is 512 times its value

    @property
    def width(self) -> int:
        return sum(part.width for part in self.planes)

    @property
    def count(self) -> int:
        return len(self.planes[0].starts)

    @property
    def range(self) -> tuple[int, int]:
        return -self.zero, (1 << self.width) - 1 - self.zero

    @cached_property
    def bits(self) -> np.ndarray:
        """[count, width]: where each bit sits in the block."""
        return np.hstack([np.add.outer(part.starts, np.arange(part.width)) for part in self.planes])


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A type whose size is known. One that is none of the subclasses can be listed and copied, but not run."""

    name: str
    id: int  # ggml's number for it
    block: int  # values per block
    size: int  # bytes per block

    def __repr__(self) -> str:
        return self.name

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.size / self.block

    def row_bytes(self, columns: int) -> int:
        return columns // self.block * self.size


@dataclass(frozen=True, eq=False, repr=False)
class FloatFormat(Format):
    exponent_bits: int


@dataclass(frozen=True, eq=False, repr=False)
class BlockFormat(Format):
    codes: Field
    d: int = 0  # byte offset of the block's scale
    m: int | None = None  # byte offset of its float16 minimum
    scales: Field | None = None
    mins: Field | None = None
    table: tuple[int, ...] | None = None  # level of each code, where levels are not evenly spaced
    d_kind: Literal["f16", "e8m0", "none"] = "f16"  # e8m0 is the power of two 2 ** (byte - 128); none is 1
    unit: float = 1.0
    writable: bool = True  # whether we have a quantizer for it

    @property
    def group(self) -> int:
        """Values that share a scale."""
        return self.block // self.scales.count if self.scales else self.block

    @property
    def levels(self) -> tuple[int, ...]:
        """The integer that each code stands for."""
        low, high = self.codes.range
        return self.table or tuple(range(low, high + 1))


@dataclass(frozen=True, eq=False, repr=False)
class GridFormat(Format):
    """Each four or eight values are a vector of a grid. `wide` holds the same values exactly, with a code for each.

    A code's top bit comes from `signs`. Their element is eight bits for eight values; or seven, and the eighth makes
    the parity even; or one bit for all the values that it covers. A scale is `2 * stored + 1`, and `d` is a float16.
    """

    wide: BlockFormat
    indices: Field
    signs: Field
    scales: Field
    d: Field

    @property
    def group(self) -> int:
        """Values that share a scale."""
        return self.wide.group


@dataclass(frozen=True, eq=False, repr=False)
class TernaryFormat(Format):
    """A byte is a fraction of 256, whose base-3 digits are codes of `wide`."""

    wide: BlockFormat
    runs: tuple[tuple[int, int, int], ...]  # (first byte, stop, digits): all their first digits, then their second ones
    d: int


QuantizedFormat = BlockFormat | GridFormat
CompactFormat = GridFormat | TernaryFormat
HeldFormat = FloatFormat | BlockFormat | CompactFormat
"""What a backend may keep in memory."""


def _field(*planes: Plane, zero: int = 0, signed: bool = False) -> Field:
    return Field(planes, zero, signed)


F32 = FloatFormat("F32", 0, 1, 4, exponent_bits=8)
F16 = FloatFormat("F16", 1, 1, 2, exponent_bits=5)
BF16 = FloatFormat("BF16", 30, 1, 2, exponent_bits=8)

Q4_0 = BlockFormat("Q4_0", 2, 32, 18, _field(plane(2, 32, 4, 16), zero=8))
Q4_1 = BlockFormat("Q4_1", 3, 32, 20, _field(plane(4, 32, 4, 16)), m=2)
Q5_0 = BlockFormat("Q5_0", 6, 32, 22, _field(plane(6, 32, 4, 16), plane(2, 32, 1), zero=16))
Q5_1 = BlockFormat("Q5_1", 7, 32, 24, _field(plane(8, 32, 4, 16), plane(4, 32, 1)), m=2)
Q8_0 = BlockFormat("Q8_0", 8, 32, 34, _field(plane(2, 32, 8), zero=128, signed=True))

# Q4_K and Q5_K keep eight 6-bit scales and mins in bytes 4 to 15. The first four of each fill the low six bits of
# a byte; the last four are a nibble of bytes 12 to 15 under the spare top bits of those bytes.
_K_SCALES = _field(_at(4, (range(4, 8), 0), (range(12, 16), 0)), _at(2, (range(4, 8), 4), (range(4, 8), 6)))
_K_MINS = _field(_at(4, (range(8, 12), 0), (range(12, 16), 4)), _at(2, (range(8, 12), 4), (range(8, 12), 6)))

Q2_K = BlockFormat(
    "Q2_K", 10, 256, 84, _field(plane(16, 256, 2, 32)),
    d=80, m=82, scales=_field(_at(4, (range(16), 0))), mins=_field(_at(4, (range(16), 4))),
)  # fmt: skip
Q3_K = BlockFormat(
    "Q3_K", 11, 256, 110, _field(plane(32, 256, 2, 32), plane(0, 256, 1, 32), zero=4),
    d=108, scales=_field(plane(96, 16, 4, 8), plane(104, 16, 2, 4), zero=32),
)  # fmt: skip
Q4_K = BlockFormat("Q4_K", 12, 256, 144, _field(plane(16, 256, 4, 32)), m=2, scales=_K_SCALES, mins=_K_MINS)
Q5_K = BlockFormat(
    "Q5_K", 13, 256, 176, _field(plane(48, 256, 4, 32), plane(16, 256, 1, 32)), m=2, scales=_K_SCALES, mins=_K_MINS
)
Q6_K = BlockFormat(
    "Q6_K", 14, 256, 210, _field(plane(0, 256, 4, 64), plane(128, 256, 2, 32), zero=32),
    d=208, scales=_field(plane(192, 16, 8), zero=128, signed=True),
)  # fmt: skip

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

IQ4_NL = BlockFormat("IQ4_NL", 20, 32, 18, _field(plane(2, 32, 4, 16)), table=_NON_LINEAR)
IQ4_XS = BlockFormat(
    "IQ4_XS", 23, 256, 136, _field(plane(8, 256, 4, 16)),
    scales=_field(plane(4, 8, 4), plane(2, 8, 2), zero=32), table=_NON_LINEAR,
)  # fmt: skip
MXFP4 = BlockFormat("MXFP4", 39, 32, 17, _field(plane(1, 32, 4, 16)), table=_DOUBLED_E2M1, d_kind="e8m0")
NVFP4 = BlockFormat(
    "NVFP4", 40, 64, 36, _field(plane(4, 64, 4, 8)),
    scales=Field((plane(0, 4, 8),), e4m3=True), table=_DOUBLED_E2M1, d_kind="none", unit=1 / 1024, writable=False,
)  # fmt: skip
Q2_0 = BlockFormat("Q2_0", 42, 64, 18, _field(plane(2, 64, 2), zero=1), writable=False)
TQ2_0 = BlockFormat("TQ2_0", 35, 256, 66, _field(plane(0, 256, 2, 32), zero=1), d=64, writable=False)
Q1_0 = BlockFormat("Q1_0", 41, 128, 18, _field(plane(2, 128, 1)), table=(-1, 1), writable=False)


def _spaced(offset: int, stride: int, repeats: int, width: int, bits: Iterable[int]) -> Plane:
    """Elements at these bits of a record of `stride` bytes, of which there are `repeats` from byte `offset`."""
    return Plane(width, tuple(8 * (offset + stride * record) + bit for record in range(repeats) for bit in bits))


def _grid(
    name: str, id: int, size: int, unit: float, levels: tuple[int, ...], indices: Field, signs: Plane, scales: Plane,
    negated: tuple[int, ...] | None = None, d: Field | None = None,
) -> GridFormat:  # fmt: skip
    """`levels` are the grid's distinct values in order, and `negated` what a sign bit makes of them.

    The wide form is 128 bytes of codes (a sign bit over a level's index), a byte per scale, and d.
    """
    groups, padding = len(scales.starts), (0,) * (8 - len(levels))
    table = levels + padding + (negated or tuple(-level for level in levels)) + padding
    wide = BlockFormat(
        f"{name}_WIDE", -id, 256, 130 + groups, _field(plane(0, 256, 4)), d=128 + groups,
        scales=_field(plane(128, groups, 8)), table=table, unit=unit, writable=False,
    )  # fmt: skip
    d = d or _field(_at(16, ([0], 0)))
    return GridFormat(name, id, 256, size, wide, indices, _field(signs), _field(scales), d)


_UP, _DOWN = (-7, 1, 9), (-9, -1, 7)  # IQ1's grid of -1, 0 and 1, moved by an eighth
_IQ2, _SEVENS = (8, 25, 43), (0, 7, 14, 21)

IQ1_S = _grid(
    "IQ1_S", 19, 50, 1 / 8, _UP, _field(plane(2, 32, 8), _spaced(34, 2, 8, 3, (0, 3, 6, 9))),
    signs=_spaced(34, 2, 8, 1, [15]), scales=_spaced(34, 2, 8, 3, [12]), negated=_DOWN,
)  # fmt: skip
IQ1_M = _grid(
    "IQ1_M", 29, 56, 1 / 8, _UP, _field(plane(0, 32, 8), _spaced(32, 1, 16, 3, (0, 4))),
    signs=_spaced(32, 1, 16, 1, (3, 7)), scales=_spaced(48, 2, 4, 3, (0, 3, 6, 9)), negated=_DOWN,
    d=_field(*(_at(4, ([byte], 4)) for byte in range(49, 56, 2))),
)  # fmt: skip
IQ2_XXS = _grid(
    "IQ2_XXS", 16, 66, 1 / 8, _IQ2, _field(_spaced(2, 8, 8, 8, (0, 8, 16, 24))),
    signs=_spaced(6, 8, 8, 7, _SEVENS), scales=_spaced(6, 8, 8, 4, [28]),
)  # fmt: skip
IQ2_XS = _grid(
    "IQ2_XS", 17, 74, 1 / 8, _IQ2, _field(_spaced(2, 2, 32, 9, [0])),
    signs=_spaced(2, 2, 32, 7, [9]), scales=plane(66, 16, 4),
)  # fmt: skip
IQ2_S = _grid(
    "IQ2_S", 22, 82, 1 / 8, _IQ2, _field(plane(2, 32, 8), plane(66, 32, 2)),
    signs=plane(34, 32, 8), scales=plane(74, 16, 4),
)  # fmt: skip
IQ3_XXS = _grid(
    "IQ3_XXS", 18, 98, 1 / 4, (4, 12, 20, 28, 36, 44, 52, 62), _field(plane(2, 64, 8)),
    signs=_spaced(66, 4, 8, 7, _SEVENS), scales=_spaced(66, 4, 8, 4, [28]),
)  # fmt: skip
IQ3_S = _grid(
    "IQ3_S", 21, 110, 1, (1, 3, 5, 7, 9, 11, 13, 15), _field(plane(2, 64, 8), plane(66, 64, 1)),
    signs=plane(74, 32, 8), scales=plane(106, 8, 4),
)  # fmt: skip
TQ1_0 = TernaryFormat("TQ1_0", 34, 256, 54, TQ2_0, ((0, 32, 5), (32, 48, 5), (48, 52, 4)), d=52)

FORMATS: dict[str, Format] = {value.name: value for value in list(globals().values()) if isinstance(value, Format)}
"""Every type that runs."""

WRITABLE: dict[str, FloatFormat | QuantizedFormat] = {
    name: format
    for name, format in FORMATS.items()
    if isinstance(format, FloatFormat | GridFormat) or (isinstance(format, BlockFormat) and format.writable)
}
"""Every type that we quantize to."""

_BY_ID = {format.id: format for format in FORMATS.values()}


def by_id(id: int) -> Format | None:
    """The type with ggml's number `id`, whether or not it runs; None if even its size is unknown."""
    if id in _BY_ID:
        return _BY_ID[id]
    import gguf

    known = (Format(kind.name, id, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items() if kind == id)
    return next(known, None)


def spelling(name: str) -> str:
    """The form in which `q4_k_m`, `Q4KM` and `Q4_K_M` are equal."""
    return "".join(filter(str.isalnum, name)).upper()


def writable(name: str) -> FloatFormat | QuantizedFormat:
    for format in WRITABLE.values():
        if spelling(format.name) == spelling(name):
            return format
    raise QcandleError(f"Cannot quantize to {name!r}. The tensor types are {', '.join(WRITABLE)}.")


def running_form(format: Format) -> FloatFormat | BlockFormat:
    """The format whose arithmetic kernels use for a tensor of this type."""
    if isinstance(format, CompactFormat):
        return format.wide
    if isinstance(format, FloatFormat | BlockFormat):
        return format
    raise QcandleError(f"Tensors of type {format.name} are not supported. Use another quantization of this model.")
