"""How the native backends arrange a block's bits, so that a shift and a mask yield four codes as four bytes.

A block becomes its scalars (`d`, `m`) and some 32-bit words, at its stored width. Backends interleave the words of 32
rows, so that each vector lane or GPU thread is one row. Everything here is a list of bit numbers: `terms` turns such
a list into shifts and masks, both to repack a file's blocks and to read the result.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qcandle.quant import codec
from qcandle.quant.formats import BlockFormat, Field, FloatFormat, HeldFormat, running_form
from qcandle.quant.tensor import Tensor

STRIP = 32
"""Rows that are interleaved."""

RUN = 32
"""Codes after which the arrangement of their bits repeats, so that a kernel can loop."""

SLAB = 256
"""Columns that a kernel takes at a time."""


class Term(NamedTuple):
    """`(source[word] << shift) & mask`; a negative shift is to the right."""

    word: int
    shift: int
    mask: int


def terms(bits: Sequence[int] | np.ndarray) -> list[Term]:
    """The terms whose OR has source bit `bits[i]` (32 per word) as its bit `i`, and 0 where that is negative."""
    masks: dict[tuple[int, int], int] = {}
    for target, source in enumerate(map(int, bits)):
        if source >= 0:
            key = (source // 32, target - source % 32)
            masks[key] = masks.get(key, 0) | 1 << target
    return [Term(*key, mask) for key, mask in masks.items()]


def side_by_side(elements: np.ndarray, spacing: int) -> list[Term]:
    return terms(np.pad(elements, ((0, 0), (0, spacing - elements.shape[1])), constant_values=-1).ravel())


class Arrangement:
    """A block's `scalars`, as (file offset, bytes), and where the bits of its `words` come from."""

    def __init__(self, format: HeldFormat, scalars: list[tuple[int, int]], largest: Field | None = None) -> None:
        """Repacking reads words that are aligned with the `largest` field."""
        self.block = max(format.block, RUN)
        self.file_size, self.scalars, self.words = format.row_bytes(self.block), scalars, 0
        self.head = sum(size for _, size in scalars)
        self._phase = largest.planes[0].starts[0] // 8 % 4 if largest else 0
        self._origins: dict[int, int] = {}  # bit of our words: bit of the file's block

    @property
    def size(self) -> int:
        return self.head + 4 * self.words

    def repacked(self, word: int) -> list[Term]:
        """A word from the file's block. Here a term's `word` is the byte offset of an unaligned 32-bit load."""
        phase, bits = self._phase, []
        for origin in (self._origins.get(bit, -1) for bit in range(32 * word, 32 * word + 32)):
            offset = min(max((origin // 8 - phase) // 4 * 4 + phase, 0), self.file_size - 4)
            bits.append(origin if origin < 0 else 32 * offset + origin - 8 * offset)
        return terms(bits)

    def _place(self, field: Field, bits: np.ndarray) -> np.ndarray:
        self._origins.update(zip(bits.ravel().tolist(), field.bits.ravel().tolist(), strict=True))
        return bits


class Layout(Arrangement):
    def __init__(self, format: FloatFormat | BlockFormat) -> None:
        if isinstance(format, FloatFormat):
            super().__init__(format, [(column * format.size, format.size) for column in range(RUN)])
            return
        d = {"f16": [(format.d, 2)], "e8m0": [(format.d, 1)], "none": []}[format.d_kind]
        super().__init__(format, d + [(m, 2) for m in [format.m] if m], format.codes)
        self._scales, self._mins = self._place_groups([format.scales, format.mins])
        self._codes = self._place_codes(format.codes)

    def quad(self, index: int) -> list[Term]:
        """Codes 4 * index to 4 * index + 3, a byte each."""
        return side_by_side(self._codes[4 * index : 4 * index + 4], 8)

    def scale(self, group: int) -> list[Term]:
        return terms(self._scales[group])

    def minimum(self, group: int, count: int = 1) -> list[Term]:
        """One group's min, or two in 16 bits each."""
        return side_by_side(self._mins[group : group + count], 16)

    def _place_groups(self, fields: list[Field | None]) -> list[np.ndarray]:
        """Even groups run through the low halves of the words and odd ones through the high, so pairs are cheap."""
        placed, used = [], 0
        for field in fields:
            if field is None:
                placed.append(np.empty(0))
                continue
            group = np.arange(field.count)[:, None]
            position = used + group // 2 * field.width + np.arange(field.width)
            placed.append(self._place(field, position // 16 * 32 + group % 2 * 16 + position % 16))
            used += field.count // 2 * field.width
        self.words += -(-used // 16)
        return placed

    def _place_codes(self, field: Field) -> np.ndarray:
        """Each run takes `field.width` words: planes of 8, 4, 2 or 1 bits, whose byte `i` serves code `i` of quads."""
        run, within = np.divmod(np.arange(field.count)[:, None], RUN)
        (quad, byte), first, planes = np.divmod(within, 4), self.words + run * field.width, []
        for width in (width for width in (8, 4, 2, 1) if field.width & width):
            word, place = np.divmod(quad, 8 // width)
            planes.append(32 * (first + word) + 8 * byte + place * width + np.arange(width))
            first = first + width
        self.words += field.count // RUN * field.width
        return self._place(field, np.hstack(planes))


@functools.cache
def layout_of(format: FloatFormat | BlockFormat) -> Layout:
    return Layout(format)


class Strips:
    """How a tensor's rows fall into strips. `rows` and `strips` are those of one expert."""

    def __init__(self, tensor: Tensor) -> None:
        self.format, self.columns = running_form(tensor.format), tensor.columns
        self.rows, self.experts = tensor.shape[-2], tensor.rows // tensor.shape[-2]
        self.strips = -(-self.rows // STRIP)


def whole_blocks(tensor: Tensor, start: int, stop: int) -> np.ndarray:
    """Rows as repacking takes them: contiguous, widened, and float rows padded with zeros to whole blocks."""
    data = codec.widen(tensor.format, tensor.read(start, stop))
    missing = -data.shape[1] % layout_of(running_form(tensor.format)).file_size
    return np.pad(data, ((0, 0), (0, missing))) if missing else np.ascontiguousarray(data)
