"""gpt-oss's experts, in checkpoints and in Ollama's files, alternate gate and up, and pack MXFP4 codes in order."""

import numpy as np

from qcandle.quant.formats import MXFP4
from qcandle.quant.tensor import Tensor


def alternate_rows(matrices: Tensor) -> list[Tensor]:
    """The even rows and the odd ones. If a matrix has an odd number, the halves have a shape that no model takes."""
    *stack, rows, columns = matrices.shape

    def half(first: int) -> Tensor:
        return Tensor(
            matrices.format,
            (*stack, 0 if rows % 2 else rows // 2, columns),
            lambda start, stop: np.ascontiguousarray(matrices.read(2 * start, 2 * stop)[first::2]),
            lambda start, stop: matrices.release(2 * start, 2 * stop),
            origin=matrices.derived_origin(f"rows {first}::2"),
        )

    return [half(0), half(1)]


def alternate_columns(vectors: Tensor) -> list[Tensor]:
    """The same for the values of vectors. Those of a quantized one cannot be taken apart, and are refused later."""
    if vectors.format.block > 1:
        return [vectors, vectors]

    def half(first: int) -> Tensor:
        def read(start: int, stop: int) -> np.ndarray:
            values = vectors.read(start, stop).reshape(stop - start, vectors.columns, -1)
            return np.ascontiguousarray(values[:, first::2]).reshape(stop - start, -1)

        return Tensor(vectors.format, (*vectors.shape[:-1], (vectors.columns + 1 - first) // 2), read, vectors.release)

    return [half(0), half(1)]


def mxfp4_blocks(scales: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """From uint8 [blocks] and [blocks, 16], whose byte `i` has codes 2i and 2i + 1. GGUF's has `i` and i + 16."""
    blocks, first, second = np.empty((len(codes), MXFP4.size), np.uint8), codes[:, :8], codes[:, 8:]
    blocks[:, 0], blocks[:, 1::2], blocks[:, 2::2] = scales, first & 15 | second << 4, first >> 4 | second & 240
    return blocks
