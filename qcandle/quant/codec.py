"""Stored rows of any format to float32, or to the format in which they run; and scaled as they are stored."""

import numpy as np

from qcandle.quant.formats import F16, F32, BlockFormat, CompactFormat, FloatFormat, Format, GridFormat, running_form
from qcandle.quant.packing import scale_blocks, steps_and_offsets, unpack


def widen(format: Format, data: np.ndarray) -> np.ndarray:
    """uint8 [rows, row bytes] as the same rows in `running_form(format)`."""
    if not isinstance(format, CompactFormat):
        return data
    from qcandle.quant import grids

    return grids.widen(format, data.reshape(-1, format.size)).reshape(len(data), -1)


def dequantize(format: Format, data: np.ndarray) -> np.ndarray:
    """uint8 [rows, row bytes] to float32 [rows, columns]."""
    data, format = np.ascontiguousarray(widen(format, data)), running_form(format)
    if isinstance(format, FloatFormat):
        if format in (F32, F16):
            return data.view(f"<f{format.size}").astype(np.float32)
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    fields = unpack(format, data)
    with np.errstate(invalid="ignore", over="ignore"):
        steps, offsets = steps_and_offsets(format, fields)
        if format.table:
            values = np.array(format.table, np.float32)[fields.codes]
        else:
            values = np.subtract(fields.codes, format.codes.zero, dtype=np.float32)
        values = values.reshape(len(steps), format.block // format.group, format.group)
        values *= steps[..., None]
        if offsets is not None:
            values += offsets[..., None]
    return values.reshape(len(data), data.shape[1] // format.size * format.block)


def can_scale_rows(format: Format) -> bool:
    return isinstance(format, GridFormat) or (isinstance(format, BlockFormat) and format.d_kind == "f16")


def scale_rows(format: Format, data: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """uint8 [rows, row bytes] with the same codes, whose values are `gains` [rows] times as large."""
    from qcandle.quant import grids

    blocks, factors = data.reshape(-1, format.size).copy(), gains.repeat(data.shape[1] // format.size)
    if isinstance(format, GridFormat):
        grids.scale_blocks(format, blocks, factors)
    else:
        assert isinstance(format, BlockFormat) and can_scale_rows(format)
        scale_blocks(format, blocks, factors)
    return blocks.reshape(data.shape)
