"""Blocks to their fields and back, in numpy. This is the specification of what the bits mean."""

from dataclasses import dataclass

import numpy as np

from qcandle.quant.formats import BlockFormat, Field


@dataclass
class Blocks:
    """The fields of `n` blocks. Those that a format lacks are None."""

    d: np.ndarray  # float32 [n]
    codes: np.ndarray  # uint8 [n, block]: indices into the format's levels
    m: np.ndarray | None = None  # float32 [n]
    scales: np.ndarray | None = None  # integers [n, groups]; E4M3 ones are the stored bytes
    mins: np.ndarray | None = None  # integers [n, groups]


def _read(field: Field, blocks: np.ndarray) -> np.ndarray:
    stored, low = np.zeros((len(blocks), field.count), np.uint8), 0
    for plane in field.planes:
        byte, bit = np.divmod(plane.starts, 8)
        stored |= (blocks.take(byte, axis=1) >> bit.astype(np.uint8) & (1 << plane.width) - 1) << low
        low += plane.width
    return stored ^ field.zero if field.signed else stored


def _write(field: Field, by_byte: np.ndarray, stored: np.ndarray) -> None:
    """`by_byte` is [size, n]: with blocks on the last axis, every operation here is on long contiguous rows."""
    stored, low = stored.T.astype(np.uint8, order="C") ^ (field.zero if field.signed else 0), 0
    for plane in field.planes:
        byte, bit = np.divmod(plane.starts, 8)
        for shift in set(bit.tolist()):  # elements at one shift never share a byte
            by_byte[byte[bit == shift]] |= (stored[bit == shift] >> low & (1 << plane.width) - 1) * (1 << shift)
        low += plane.width


def _half(blocks: np.ndarray, offset: int) -> np.ndarray:
    return blocks[:, offset : offset + 2].view(np.float16)[:, 0]


def unpack(format: BlockFormat, data: np.ndarray) -> Blocks:
    blocks = data.reshape(-1, format.size)
    if format.d_kind == "f16":
        d = _half(blocks, format.d).astype(np.float32)
    elif format.d_kind == "e8m0":
        d = np.ldexp(np.float32(1), blocks[:, format.d].astype(np.int32) - 128)
    else:
        d = np.ones(len(blocks), np.float32)
    return Blocks(
        d,
        _read(format.codes, blocks),
        None if format.m is None else _half(blocks, format.m).astype(np.float32),
        *(
            _read(field, blocks).astype(np.int16) - field.zero if field else None
            for field in (format.scales, format.mins)
        ),
    )


def pack(format: BlockFormat, fields: Blocks) -> np.ndarray:
    """uint8 [n, size]. `d` and `m` must already be values that the format can hold."""
    by_byte = np.zeros((format.size, len(fields.d)), np.uint8)
    _write(format.codes, by_byte, fields.codes)
    for field, values in ((format.scales, fields.scales), (format.mins, fields.mins)):
        if field and values is not None:
            _write(field, by_byte, values + field.zero)
    blocks = np.ascontiguousarray(by_byte.T)
    if format.d_kind == "f16":
        _half(blocks, format.d)[:] = fields.d
    elif format.d_kind == "e8m0":
        blocks[:, format.d] = np.frexp(fields.d)[1] + 127
    if format.m is not None:
        _half(blocks, format.m)[:] = fields.m
    return blocks


def scaled_halves(halves: np.ndarray, factors: np.ndarray) -> np.ndarray:
    most = float(np.finfo(np.float16).max)
    return (halves.astype(np.float32) * factors).clip(-most, most).astype(np.float16)


def scale_blocks(format: BlockFormat, blocks: np.ndarray, factors: np.ndarray) -> None:
    """In place, for a format whose `d` is a float16."""
    for halves in (_half(blocks, offset) for offset in (format.d, format.m) if offset is not None):
        halves[:] = scaled_halves(halves, factors)


def _e4m3(stored: np.ndarray) -> np.ndarray:
    """In units of 2 ** -9. As in ggml, the sign bit is ignored, and NaN is 0."""
    bits = np.where(stored == 0x7F, 0, stored).astype(np.int32) & 0x7F
    return np.where(bits < 8, bits, (bits & 7 | 8) << (bits >> 3) >> 1)


def steps_and_offsets(format: BlockFormat, fields: Blocks) -> tuple[np.ndarray, np.ndarray | None]:
    """float32 [n, groups] each: a value is `step * level + offset`."""
    steps = fields.d[:, None] * np.float32(format.unit)
    if format.scales and fields.scales is not None:
        steps = steps * (_e4m3(fields.scales) if format.scales.e4m3 else fields.scales).astype(np.float32)
    if fields.m is None:
        return steps, None
    return steps, fields.m[:, None] if fields.mins is None else -(fields.m[:, None] * fields.mins.astype(np.float32))
