"""A tensor in another type. Nothing is computed until its rows are read."""

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.quant import formats
from qcandle.quant.formats import F16, BlockFormat, FloatFormat, Format
from qcandle.quant.tensor import Tensor


def _finite(format: Format, data: np.ndarray) -> bool:
    """Whether no float or block scale has the exponent of NaN and infinity. Other types pass unchecked."""
    if isinstance(format, FloatFormat):
        exponent = (1 << format.exponent_bits) - 1 << 8 * format.size - 1 - format.exponent_bits
        return bool((np.ascontiguousarray(data).view(f"<u{format.size}") & exponent).max() < exponent)
    if isinstance(format, BlockFormat) and format.d_kind == "f16":
        blocks = data.reshape(-1, format.size)
        return all(_finite(F16, blocks[:, at : at + 2]) for at in (format.d, format.m) if at is not None)
    return True


def encode(name: str, tensor: Tensor, format: Format, importance: np.ndarray | None = None) -> Tensor:
    """A tensor that already has the type keeps its bytes. `importance` is [columns], or [experts, columns]."""

    def copy(start: int, stop: int) -> np.ndarray:
        if not _finite(format, data := tensor.read(start, stop)):
            raise QcandleError(f"Tensor {name} holds NaN or infinity. The source is damaged: download it again.")
        return data

    if format == tensor.format:
        return Tensor(format, tensor.shape, copy, tensor.release)

    from qcandle.quant.quantizer import quantize_rows

    target = formats.writable(format.name)
    weights = [None] if importance is None else importance.reshape(-1, tensor.columns)
    rows = tensor.rows // len(weights)  # per expert

    def quantize(start: int, stop: int) -> np.ndarray:
        parts = []
        for expert in range(start // rows, -(-stop // rows)):
            values = tensor.floats(max(start, expert * rows), min(stop, (expert + 1) * rows))
            try:
                parts.append(quantize_rows(values, target, weights[expert]))
            except QcandleError as error:
                raise QcandleError(f"Tensor {name}: {error}") from None
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return Tensor(format, tensor.shape, quantize, tensor.release)
