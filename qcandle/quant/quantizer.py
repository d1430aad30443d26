"""Float rows to blocks. Each call uses one core and releases the GIL; a block's result depends on that block alone."""

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.jit import isa
from qcandle.quant import grid_fit, grids, packing, search
from qcandle.quant.formats import F16, F32, FloatFormat, GridFormat, QuantizedFormat


def _too_large(format: FloatFormat | QuantizedFormat, values: np.ndarray) -> QcandleError:
    return QcandleError(f"{format.name} cannot hold values as large as {np.abs(values).max():.3g}. Use BF16 or F32.")


def fit(values: np.ndarray, format: QuantizedFormat, importance: np.ndarray | None = None) -> packing.Blocks:
    """The fields for finite float32 [rows, columns]. `importance` [columns] weights each column's squared error.

    Those of a grid format are its wide form's.
    """
    values, columns = np.ascontiguousarray(values, np.float32), values.shape[1]
    if columns % format.block:
        raise QcandleError(f"{format.name} needs rows that are a multiple of {format.block} long, not {columns}.")
    weights = np.ones(columns, np.float32)
    if importance is not None:
        if importance.shape != (columns,) or not np.isfinite(importance).all() or (importance < 0).any():
            raise QcandleError(f"The importance weights must be {columns} finite numbers, none of them negative.")
        if importance.any():  # the floor keeps a column that calibration never reached from being ignored
            weights = np.maximum(importance / importance.mean(dtype=float), 1e-6).astype(np.float32)
    kernel, form = (grid_fit.fit_blocks, format.wide) if isinstance(format, GridFormat) else (search.fit_blocks, format)
    count, groups = values.size // format.block, format.block // format.group
    stride = -(-count // 64) * 64 | 64  # an odd number of cache lines, so that rows do not evict each other
    d, m = np.zeros((2, stride), np.float32)
    scales, mins = np.empty((2, groups, stride), np.int16)
    codes, scratch = np.empty((format.block, stride), np.uint8), np.empty((search.SCRATCH_VECTORS, 16), np.float32)
    kernel(isa.current(), format)(
        count, values=values, importance=weights, row_blocks=columns // format.block, scratch=scratch, stride=stride,
        d=d, m=m, scales=scales, mins=mins, codes=codes,
    )  # fmt: skip
    if not (np.isfinite(d[:count]).all() and np.isfinite(m[:count]).all()):
        raise _too_large(format, values)
    return packing.Blocks(
        d[:count],
        codes.T[:count],
        None if form.m is None else m[:count],
        scales.T[:count] if form.scales else None,
        mins.T[:count] if form.mins else None,
    )


def pack(format: QuantizedFormat, fields: packing.Blocks) -> np.ndarray:
    """uint8 [blocks, format.size]"""
    return grids.pack(format, fields) if isinstance(format, GridFormat) else packing.pack(format, fields)


def quantize_rows(
    values: np.ndarray, format: FloatFormat | QuantizedFormat, importance: np.ndarray | None = None
) -> np.ndarray:
    """float32 [rows, columns] to uint8 [rows, row bytes]."""
    values = np.ascontiguousarray(values, np.float32)
    peak = max(-float(values.min(initial=0)), float(values.max(initial=0)))
    if not np.isfinite(peak):
        raise QcandleError("The values include NaN or infinity, so their source is damaged.")
    if isinstance(format, QuantizedFormat):
        if peak > 1e15:  # the search squares them
            raise _too_large(format, values)
        return pack(format, fit(values, format, importance)).reshape(len(values), format.row_bytes(values.shape[1]))
    if format is F32:
        return values.view(np.uint8)
    if peak >= (65520 if format is F16 else 3.396e38):  # these round to infinity
        raise _too_large(format, values)
    if format is F16:
        return values.astype(np.float16).view(np.uint8)
    bits = values.view(np.uint32)
    return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16).view(np.uint8)
