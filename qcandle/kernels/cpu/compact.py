"""Panels of the types that have no plain code per value, held at their stored size and decoded in registers.

They give the codes and scales of the format's wide form, so a product has the same bits as with widened weights.
Their bits do not repeat from run to run, so a run's number must be known when the kernel is built.
"""

import functools

import numpy as np

from qcandle.jit.isa import Machine
from qcandle.jit.vector import I8, I16, I32, Value
from qcandle.kernels.cpu.panels import Panel, combine
from qcandle.kernels.layout import RUN, Arrangement, Term, layout_of, side_by_side, terms
from qcandle.quant import grids
from qcandle.quant.formats import CompactFormat, Field, GridFormat, HeldFormat, TernaryFormat

_PARITY_BITS = 0xAA00AA00  # the eighth signs, in the second of two sign words


class GridLayout(Arrangement):
    """Words of four indices' low bytes, words of their higher bits, words of signs, and the rest.

    Two words hold the signs of 64 columns: in byte `b`, those of columns 4b and 4b + 1 of each 16, and in the other
    word those of 4b + 2 and 4b + 3. Where parity leaves bits free, they make up the first word of the rest.
    """

    def __init__(self, format: GridFormat) -> None:
        whole_d, indices, signs = len(format.d.planes) == 1, format.indices, format.signs
        super().__init__(format, [(format.d.planes[0].starts[0] // 8, 2)] if whole_d else [], indices)
        word, byte = np.divmod(np.arange(indices.count)[:, None], 4)
        low, high = 32 * word + 8 * byte + np.arange(8), word * (indices.width - 8) + np.arange(indices.width - 8)
        first_high = indices.count // 4
        self._indices = self._place(indices, np.hstack([low, 32 * (first_high + high // 8) + 8 * byte + high % 8]))
        self.first_signs = first_rest = first_high + high.size // 32
        self.rest_bits = list[int]()
        if signs.width > 1:
            column = np.arange(256).reshape(32, 8)
            pair = self.first_signs + column // 64 * 2 + column % 4 // 2
            bits = 32 * pair + column % 16 // 4 * 8 + column % 64 // 16 * 2 + column % 2
            self._place(signs, bits[:, : signs.width])
            first_rest += 8
        if signs.width == 7:  # the free bits of four words interleave, by a shift and a mask each
            self.rest_bits += [
                32 * (self.first_signs + bit % 2 * 2 + (bit & 8) // 2 + 1) + (bit | 9) for bit in range(32)
            ]
        fields = [signs] * (signs.width == 1) + [format.scales] + [format.d] * (not whole_d)
        stops = np.cumsum([field.bits.size for field in fields])
        self.rest_bits += range(32 * first_rest, 32 * first_rest + stops[-1] - len(self.rest_bits))
        self.rest: dict[Field, np.ndarray] = {
            field: np.arange(stop - field.bits.size, stop).reshape(field.bits.shape)
            for field, stop in zip(fields, stops, strict=True)
        }
        if signs.bits.shape == (32, 1):  # even vectors in the low half of the word, and odd ones in the high
            self.rest[signs] = self.rest[signs].reshape(2, 16).T.reshape(32, 1)
        for field, places in self.rest.items():
            self._place(field, np.array(self.rest_bits)[places])
        self.words = max(self._origins) // 32 + 1

    def index_bytes(self, word: int, high: bool) -> list[Term]:
        """The low or the high bytes of four indices."""
        return side_by_side(self._indices[4 * word : 4 * word + 4, slice(8, None) if high else slice(8)], 8)


class TernaryLayout(Arrangement):
    """The bytes keep their order."""

    def __init__(self, format: TernaryFormat) -> None:
        super().__init__(format, [(format.d, 2)])
        self.words = format.runs[-1][1] // 4
        self._origins = {bit: bit for bit in range(32 * self.words)}
        self.quads = [
            (byte // 4, digit) for a, b, digits in format.runs for digit in range(digits) for byte in range(a, b, 4)
        ]  # (word, digit)


@functools.cache
def _compact_layout(format: CompactFormat) -> GridLayout | TernaryLayout:
    return GridLayout(format) if isinstance(format, GridFormat) else TernaryLayout(format)


def arrangement(format: HeldFormat) -> Arrangement:
    return _compact_layout(format) if isinstance(format, CompactFormat) else layout_of(format)


class GridPanel(Panel):
    """Its quads are transposed: of each 16 columns, quad `n` has the columns n, n + 4, n + 8 and n + 12.

    That way, bytes that are looked up for four indices at once stay where they are. Two columns at a time are brought
    into a byte as [first code][first sign, second sign][second code], from the low bits up.
    """

    def __init__(self, k: Machine, format: GridFormat, block: Value, row: Value | int) -> None:
        layout = _compact_layout(format)
        assert isinstance(layout, GridLayout)
        super().__init__(k, format.wide, block, row, layout)
        self._grid, self._layout = format, layout
        self._width = 2 if format.indices.count == 32 else 3  # bits of a code without its sign
        self._rest_word = functools.cache(lambda word: self._read(terms(layout.rest_bits[32 * word : 32 * word + 32])))
        self._vectors, self._sign_words = functools.cache(self._look_up), functools.cache(self._signs)
        self._pair = functools.cache(self._merge)

    def _half_d(self) -> Value:
        places = self._layout.rest.get(self._grid.d)
        return super()._half_d() if places is None else combine(terms(places[0]), self._rest_word).to(I16)

    def scale(self, group: int) -> Value:
        return combine(terms([-1, *self._layout.rest[self._grid.scales][group]]), self._rest_word) | 1

    def codes(self, run: int | Value, quad: int, zero: int) -> Value:
        assert isinstance(run, int)
        pair, width, second = self._pair(2 * run + quad // 4, quad % 4 // 2), self._width, quad % 2
        window = 6 if self.k.isa.byte_permutes else 4  # bits that a lookup takes
        shift = max(2 * width + 2 - window, 0) * second
        byte = np.arange(1 << window) << shift  # every value that the window can show
        code = byte >> (width + 2) * second & (1 << width) - 1 | (byte >> width + second & 1) << 3
        table = tuple((np.array(self._grid.wide.levels)[code] + zero).tolist())
        return self.k.lookup(table, pair >> shift if window == 6 else pair >> shift & 0x0F0F0F0F)

    def _merge(self, sixteen: int, pair: int) -> Value:
        """In byte `b`, columns 4b + 2 * pair and the next, of those 16."""
        width, field = self._width, self._grid.signs
        if width == 3:
            codes = self._vectors(sixteen // 2)[2 * (sixteen % 2) + pair]
        else:
            codes = self._vectors(sixteen // 4)[sixteen % 4] >> 2 * pair
        if field.width == 1:
            kind = I16 if field.count == 32 else I32
            bit = int(self._layout.rest[field][sixteen * field.count // 16, 0])
            signs = (self._rest_word(0).view(kind) << kind.bits - 1 - bit).shift_signed(kind.bits - 1).view(I32)
        else:
            signs, shift = self._sign_words(sixteen // 4)[pair], width - 2 * (sixteen % 4)
            signs = signs << shift if shift > 0 else signs >> -shift
        return codes ^ (codes ^ signs) & 0x03030303 << width

    def _look_up(self, step: int) -> list[Value]:
        """Eight indices' vectors, as words with four columns in a byte; or two, where codes have three bits."""
        k, layout, codes = self.k, self._layout, grids.grid(self._grid)
        # Where an entry has its codes: columns that `_merge` pairs lie either side of the room for their signs.
        places = np.array([0, 4, 2, 6, 8, 12, 10, 14] if self._width == 2 else [0, 5, 8, 13])
        entries = (codes << places).sum(1)
        words = [
            (
                self._read(layout.index_bytes(word, False)),
                self._read(layout.index_bytes(word, True)) if len(codes) > 256 else None,
            )
            for word in (2 * step, 2 * step + 1)
        ]
        result = list[Value]()
        if k.isa.byte_permutes:
            for low, high in zip(*(k.look_up_bytes(entries >> bit & 255, words) for bit in (0, 8)), strict=True):
                result += [low, high] if self._width == 3 else _interleave(low, high)
            return result
        for word in words:
            if self._width == 2:
                a, b, c, d = (k.gather(entries, _index(*word, byte)) for byte in range(4))
                result += [a | b << 16, c | d << 16]
            else:
                a, b, c, d = (k.gather(entries & 255 | entries >> 8 << 16, _index(*word, byte)) for byte in range(4))
                low, high = a | b << 8, c | d << 8
                result += [low & 0xFFFF | high << 16, low >> 16 | high & 0xFFFF0000]
        return result

    def _signs(self, step: int) -> tuple[Value, Value]:
        """Of 64 columns."""
        first, second = (self._word(self._layout.first_signs + 2 * step + pair) for pair in (0, 1))
        if self._grid.signs.width == 7:
            parity = first ^ second
            parity ^= parity << 1
            second ^= (parity ^ parity << 8) & _PARITY_BITS
        return first, second


def _interleave(a: Value, b: Value) -> list[Value]:
    """In each lane, the bytes a0 b0 a1 b1, and a2 b2 a3 b3."""
    both, lanes = a.code.join(a.view(I8), b.view(I8)), range(4 * a.type.lanes)
    return [
        both.pick(lane // 4 * 4 + first + lane % 4 // 2 + lane % 2 * len(lanes) for lane in lanes).view(I32)
        for first in (0, 2)
    ]


def _index(low: Value, high: Value | None, byte: int) -> Value:
    """One of the four whose low and high bytes these are."""
    if high is None:
        return low >> 8 * byte & 255
    pairs = low >> 8 & 0x00FF00FF | high & 0xFF00FF00 if byte % 2 else low & 0x00FF00FF | high << 8 & 0xFF00FF00
    return pairs >> 16 if byte > 1 else pairs & 0xFFFF


class TernaryPanel(Panel):
    def __init__(self, k: Machine, format: TernaryFormat, block: Value, row: Value | int) -> None:
        layout = _compact_layout(format)
        assert isinstance(layout, TernaryLayout)
        super().__init__(k, format.wide, block, row, layout)
        self._quads, self._fraction = layout.quads, functools.cache(self._shifted)
        self._later_digits = functools.cache(self._look_up)

    def _shifted(self, word: int, digit: int) -> Value:
        """The fractions that start with this digit, minus 128, which tripling keeps."""
        if digit == 0:
            return (self._word(word) ^ 0x80808080).view(I8)
        before = self._fraction(word, digit - 1)
        return self.k.pin(before + before) + before

    def _look_up(self, word: int) -> Value:
        """The second to the fifth digit, in two bits each."""
        fractions = np.arange(256)[:, None] * 3 ** np.arange(1, 5) % 256
        return self.k.look_up_bytes((fractions * 3 >> 8 << 2 * np.arange(4)).sum(1), [(self._word(word), None)])[0]

    def _stored_codes(self, run: int | Value, quad: int) -> Value:
        assert isinstance(run, int)
        word, digit = self._quads[run * RUN // 4 + quad]
        if digit and self.k.isa.byte_permutes:
            return self._later_digits(word) >> 2 * (digit - 1) & 0x03030303
        fraction = self._fraction(word, digit)
        return ((fraction < 86 - 128).to(I8) + 1 - (fraction > 170 - 128).to(I8)).view(I32)


def panel_of(k: Machine, format: HeldFormat, block: Value, row: Value | int = 0) -> Panel:
    if isinstance(format, GridFormat):
        return GridPanel(k, format, block, row)
    if isinstance(format, TernaryFormat):
        return TernaryPanel(k, format, block, row)
    return Panel(k, format, block, row, layout_of(format))
