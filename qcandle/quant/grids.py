"""Widens the types whose codes index a grid of vectors, without loss. The grids come from the `gguf` package.

Each reader turns blocks [n, size] into words [n, 32] of eight 4-bit codes, integer scales, and the bytes of `d`.
"""

import functools
from collections.abc import Callable

import numpy as np

from qcandle.quant import packing
from qcandle.quant.formats import GridFormat

_Wide = tuple[np.ndarray, np.ndarray, np.ndarray]

_BYTES = np.arange(256, dtype=np.uint32)
_SIGNS = sum((_BYTES >> bit & 1) << 4 * bit + 3 for bit in range(8)) + np.zeros(256, np.uint32)
_EVEN_SIGNS = _SIGNS[np.arange(128) | (np.bitwise_count(np.arange(128)) & 1) << 7]  # the eighth sign is a parity bit


@functools.cache
def _grid(format: GridFormat, shift: float = 0) -> np.ndarray:
    """Each vector of the grid, plus `shift`, as packed codes of the wide form."""
    import gguf

    source = getattr(gguf.quants, format.name)
    source.init_grid()
    vectors = source.grid.reshape(source.grid_shape)
    levels = (vectors + shift) * 8 if shift else vectors
    codes = (levels[..., None] == np.array(format.wide.table)).argmax(-1).astype(np.uint32)
    packed = (codes << 4 * np.arange(codes.shape[1], dtype=np.uint32)).sum(-1)
    return packed.astype(np.uint32 if codes.shape[1] == 8 else np.uint16)


def _split(numbers: np.ndarray, width: int, count: int) -> np.ndarray:
    """[n, m] to [n, m * count]: the first `count` fields of each number, from its low bits up."""
    shifts = (width * np.arange(count)).astype(numbers.dtype)
    return (numbers[..., None] >> shifts & (1 << width) - 1).reshape(len(numbers), -1)


def _as(blocks: np.ndarray, start: int, stop: int, kind: str) -> np.ndarray:
    return np.ascontiguousarray(blocks[:, start:stop]).view(kind)


def _with_high_bits(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return low | high.astype(np.uint16) << 8


def _iq2_xxs(format: GridFormat, blocks: np.ndarray) -> _Wide:
    indices, rest = blocks[:, 2:].reshape(-1, 8, 8)[..., :4].reshape(-1, 32), _as(blocks, 2, 66, "<u4")[:, 1::2]
    return _grid(format)[indices] | _EVEN_SIGNS[_split(rest, 7, 4)], rest >> 28, blocks[:, :2]


def _iq2_xs(format: GridFormat, blocks: np.ndarray) -> _Wide:
    entries = _as(blocks, 2, 66, "<u2")
    return _grid(format)[entries & 511] | _EVEN_SIGNS[entries >> 9], _split(blocks[:, 66:], 4, 2), blocks[:, :2]


def _iq2_s(format: GridFormat, blocks: np.ndarray) -> _Wide:
    indices = _with_high_bits(blocks[:, 2:34], _split(blocks[:, 66:74], 2, 4))
    return _grid(format)[indices] | _SIGNS[blocks[:, 34:66]], _split(blocks[:, 74:], 4, 2), blocks[:, :2]


def _iq3_xxs(format: GridFormat, blocks: np.ndarray) -> _Wide:
    rest = _as(blocks, 66, 98, "<u4")
    return _grid(format).take(blocks[:, 2:66]).view("<u4") | _EVEN_SIGNS[_split(rest, 7, 4)], rest >> 28, blocks[:, :2]


def _iq3_s(format: GridFormat, blocks: np.ndarray) -> _Wide:
    words = _grid(format).take(_with_high_bits(blocks[:, 2:66], _split(blocks[:, 66:74], 1, 8))).view("<u4")
    return words | _SIGNS[blocks[:, 74:106]], _split(blocks[:, 106:], 4, 2), blocks[:, :2]


def _shifted_grids(format: GridFormat) -> np.ndarray:
    """IQ1's grid moved up by an eighth, then down; bit 11 of an index chooses."""
    return np.concatenate([_grid(format, 1 / 8), _grid(format, -1 / 8)])


def _iq1_s(format: GridFormat, blocks: np.ndarray) -> _Wide:
    rest = _as(blocks, 34, 50, "<u2")
    high = _split(rest, 3, 4) | (rest >> 15 << 3).repeat(4, 1)
    return _shifted_grids(format)[_with_high_bits(blocks[:, 2:34], high)], rest >> 12 & 7, blocks[:, :2]


def _iq1_m(format: GridFormat, blocks: np.ndarray) -> _Wide:
    rest = _as(blocks, 48, 56, "<u2")
    nibbles = (rest >> 12).astype(np.uint8)
    words = _shifted_grids(format)[_with_high_bits(blocks[:, :32], _split(blocks[:, 32:48], 4, 2))]
    return words, _split(rest, 3, 4), nibbles[:, 0::2] | nibbles[:, 1::2] << 4


_READERS: dict[str, Callable[[GridFormat, np.ndarray], _Wide]] = {
    reader.__name__[1:].upper(): reader for reader in (_iq1_s, _iq1_m, _iq2_xxs, _iq2_xs, _iq2_s, _iq3_xxs, _iq3_s)
}


def _ternary(format: GridFormat, blocks: np.ndarray) -> np.ndarray:
    """TQ1_0 holds up to five base-3 digits per byte, as a fraction of 256."""
    runs = ((0, 32, 5), (32, 48, 5), (48, 52, 4))
    fractions = np.hstack([blocks[:, a:b] * np.uint8(3**digit) for a, b, digits in runs for digit in range(digits)])
    codes = (fractions.astype(np.uint16) * 3 >> 8).astype(np.uint8)
    return packing.pack(format.wide, packing.Blocks(_as(blocks, 52, 54, "<f2")[:, 0], codes))


def widen(format: GridFormat, blocks: np.ndarray) -> np.ndarray:
    """uint8 [n, format.size] to uint8 [n, format.wide.size]."""
    if format.name not in _READERS:
        return _ternary(format, blocks)
    words, scales, d = _READERS[format.name](format, blocks)
    return np.hstack([np.ascontiguousarray(words).view(np.uint8), (2 * scales + 1).astype(np.uint8), d])
