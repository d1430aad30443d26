"""Random tensors of any type, made from random bytes so that every bit pattern occurs."""

import numpy as np

from qcandle.quant import codec
from qcandle.quant.formats import BlockFormat, FloatFormat
from qcandle.quant.quantizer import quantize_rows
from qcandle.quant.tensor import Tensor


def random_tensor(format, shape, seed=0):
    """Rows have a norm of about 1."""
    rng, rows, columns = np.random.default_rng(seed), int(np.prod(shape[:-1])), shape[-1]
    if isinstance(format, FloatFormat):
        values = rng.standard_normal((rows, columns), np.float32) * columns**-0.5
        return Tensor.from_bytes(format, shape, quantize_rows(values, format))
    blocks = rng.integers(0, 256, (rows * columns // format.block, format.size), np.uint8)
    _set_scales(format, blocks, np.ones((2, len(blocks))))
    spread = codec.dequantize(format, blocks[:64]).std() * columns**0.5
    _set_scales(format, blocks, rng.uniform(0.5, 1.5, (2, len(blocks))) / spread)
    return Tensor.from_bytes(format, shape, blocks)


def _set_scales(format, blocks, scales):
    d, m = scales.astype(np.float16).view(np.uint8).reshape(2, -1, 2)
    if format.name == "Q2_0":  # its levels are -1 to 2, so the signs of d must vary for a mean of 0
        d[:, 1] |= blocks[:, 2] & 128
    if format.name == "IQ1_M":  # d is the top nibbles of the last four words
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | np.stack([d << 4, d & 240], -1).reshape(-1, 4)
    elif not isinstance(format, BlockFormat):
        blocks[:, slice(52, 54) if format.name == "TQ1_0" else slice(2)] = d
    elif format.d_kind == "e8m0":
        blocks[:, format.d] = np.round(np.log2(scales[0])) + 128
    elif format.name == "NVFP4":  # the exponents, which stop at the subnormals
        blocks[:, :4] = (
            blocks[:, :4] & 7 | np.clip(np.round(np.log2(scales[0])) + 7, 0, 14).astype(np.uint8)[:, None] << 3
        )
    else:
        blocks[:, format.d : format.d + 2] = d
        if format.m is not None:
            blocks[:, format.m : format.m + 2] = m
