"""The types that have no plain code per value, to and from their wide forms. The grids come from `gguf`."""

import functools

import numpy as np

from qcandle.quant import packing
from qcandle.quant.formats import CompactFormat, Field, GridFormat, TernaryFormat

_CHUNK = 4000  # blocks whose temporaries stay in the cache; a power of two would make transposing slow


@functools.cache
def grid(format: GridFormat) -> np.ndarray:
    """uint32 [entries, values]: each vector as codes of the wide form, without signs."""
    import gguf

    source = getattr(gguf.quants, format.name)
    source.init_grid()
    return np.unique(source.grid, return_inverse=True)[1].reshape(source.grid_shape).astype(np.uint32)


def nibbles(codes: np.ndarray) -> np.ndarray:
    """Rows of four or eight codes, each as one number."""
    return (codes << 4 * np.arange(codes.shape[1])).sum(-1).astype(f"<u{codes.shape[1] // 2}")


@functools.cache
def _tables(format: GridFormat) -> tuple[np.ndarray, np.ndarray]:
    """The wide codes for each index, and the sign bits of eight codes for each element of `format.signs`."""
    width = format.signs.width
    stored = np.arange(1 << width)
    signs = {1: stored * 255, 7: stored | (np.bitwise_count(stored) & 1) << 7, 8: stored}[width]
    return nibbles(grid(format)), nibbles((signs[:, None] >> np.arange(8) & 1) << 3)


def _read(field: Field, halves: np.ndarray) -> np.ndarray:
    """[count, n] from the blocks' 16-bit words, [size / 2, n]. A plane may cross into the next word."""
    stored, low = np.zeros((field.count, halves.shape[1]), np.uint16), 0
    for plane in field.planes:
        word, bit = np.divmod(plane.starts, 16)
        bit, crossing = bit.astype(np.uint16)[:, None], bit + plane.width > 16
        part = halves[word] >> bit
        part[crossing] |= halves[word[crossing] + 1] << 16 - bit[crossing]
        stored |= (part & (1 << plane.width) - 1) * (1 << low)
        low += plane.width
    return stored


def _write(field: Field, halves: np.ndarray, stored: np.ndarray) -> None:
    """The reverse of `_read`, into words that start as zeros."""
    low = 0
    for plane in field.planes:
        for start, part in zip(plane.starts, stored >> low & (1 << plane.width) - 1, strict=True):
            word, bit = divmod(start, 16)
            halves[word] |= part << bit
            if bit + plane.width > 16:
                halves[word + 1] |= part >> 16 - bit
        low += plane.width


def _widen_grid(format: GridFormat, blocks: np.ndarray) -> np.ndarray:
    (vectors, signs), out = _tables(format), np.empty((len(blocks), format.wide.size // 2), "<u2")
    for start in range(0, len(blocks), _CHUNK):
        halves, wide = np.ascontiguousarray(blocks[start : start + _CHUNK].view("<u2").T), out[start : start + _CHUNK]
        words = vectors.take(_read(format.indices, halves).T).view("<u4")
        words |= signs.take(_read(format.signs, halves).repeat(32 // format.signs.count, 0).T)
        scales = 2 * _read(format.scales, halves) + 1
        wide[:, :64], wide[:, 64:-1] = words.view("<u2"), (scales[::2] | scales[1::2] << 8).T
        wide[:, -1] = _read(format.d, halves)[0]
    return out.view(np.uint8)


def _widen_ternary(format: TernaryFormat, blocks: np.ndarray) -> np.ndarray:
    fractions = np.hstack(
        [blocks[:, a:b] * np.uint8(3**digit) for a, b, count in format.runs for digit in range(count)]
    )
    d = np.ascontiguousarray(blocks[:, format.d : format.d + 2]).view("<f2")[:, 0]
    return packing.pack(format.wide, packing.Blocks(d, (fractions.astype(np.uint16) * 3 >> 8).astype(np.uint8)))


def widen(format: CompactFormat, blocks: np.ndarray) -> np.ndarray:
    """uint8 [n, format.size] to uint8 [n, format.wide.size]."""
    return _widen_grid(format, blocks) if isinstance(format, GridFormat) else _widen_ternary(format, blocks)


def place_values(format: GridFormat) -> np.ndarray:
    """A vector's key has its codes as digits, in the base of the number of levels. These are the digits' weights."""
    return (int(grid(format).max()) + 1) ** np.arange(grid(format).shape[1])


@functools.cache
def indices_by_key(format: GridFormat) -> np.ndarray:
    """Each vector's index in the grid, at its key."""
    keys = grid(format) @ place_values(format)
    table = np.zeros(keys.max() + 1, np.uint16)
    table[keys] = np.arange(len(keys))
    return table


def pack(format: GridFormat, fields: packing.Blocks) -> np.ndarray:
    """uint8 [n, format.size], from fields of the wide form whose vectors and signs the format can hold."""
    assert fields.scales is not None
    codes, places = np.ascontiguousarray(fields.codes.T), place_values(format).astype(np.uint16)
    keys = np.einsum("vin,i->vn", (codes & 7).reshape(format.indices.count, len(places), -1), places)
    signs = (codes >> 3).reshape(format.signs.count, -1, len(fields.d))[:, :8]
    halves = np.zeros((format.size // 2, len(fields.d)), "<u2")
    for field, stored in (
        (format.indices, indices_by_key(format)[keys]),
        (format.signs, np.einsum("sin,i->sn", signs, 1 << np.arange(8, dtype=np.uint8))),
        (format.scales, fields.scales.T // 2),
        (format.d, fields.d.astype(np.float16).view(np.uint16)[None]),
    ):
        _write(field, halves, stored.astype(np.uint16))
    return np.ascontiguousarray(halves.T).view(np.uint8)


def scale_blocks(format: GridFormat, blocks: np.ndarray, factors: np.ndarray) -> None:
    """In place, in uint8 [n, format.size]."""
    halves = blocks.view("<u2").T
    old, flips = _read(format.d, halves), np.zeros_like(halves)
    _write(format.d, flips, old ^ packing.scaled_halves(old.view(np.float16), factors).view(np.uint16))
    halves ^= flips
