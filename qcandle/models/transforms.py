"""How a checkpoint's tensor becomes GGUF's. Nothing is read until rows are asked for."""

from collections.abc import Callable

import numpy as np

from qcandle.models.hyperparameters import Hyperparameters
from qcandle.quant.formats import F32
from qcandle.quant.tensor import Tensor

Transform = Callable[[Hyperparameters, Tensor], Tensor]


def as_float32(vector: Tensor, change: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Tensor:
    def read(start: int, stop: int) -> np.ndarray:
        return change(vector.floats(0, 1)[0])[None].view(np.uint8)[start:stop]

    return Tensor(F32, vector.shape, read, vector.release)


def plus_one(hp: Hyperparameters, vector: Tensor) -> Tensor:
    """Gemma's checkpoints store a norm's weight less one."""
    return as_float32(vector, lambda values: values + 1)


def transpose(hp: Hyperparameters, matrix: Tensor) -> Tensor:
    """GPT-2's checkpoints store [inputs, outputs]. Every read touches the whole matrix, and these are small."""
    if len(matrix.shape) == 1:
        return matrix

    def read(start: int, stop: int) -> np.ndarray:
        values = matrix.read(0, matrix.rows).view(f"u{matrix.format.size}")
        return np.ascontiguousarray(values[:, start:stop].T).view(np.uint8)

    return Tensor(matrix.format, matrix.shape[::-1], read, lambda start, stop: matrix.release(0, matrix.rows))


def interleave(hp: Hyperparameters, tensor: Tensor) -> Tensor:
    """Makes neighbours of the two rows of each rotated pair, which a checkpoint holds half a head apart."""
    head = np.arange(hp.head_size)
    head[: hp.rotated // 2 * 2] = head[: hp.rotated // 2 * 2].reshape(2, -1).T.ravel()
    return _reorder(tensor, lambda rows: rows - rows % hp.head_size + head[rows % hp.head_size], hp.head_size)


def ungroup(hp: Hyperparameters, tensor: Tensor) -> Tensor:
    """Falcon's checkpoints hold each group's queries, key and value together; GGUF holds all the queries first."""
    groups = np.arange(hp.heads + 2 * hp.kv_heads).reshape(hp.kv_heads, -1)
    heads = np.concatenate([groups[:, :-2].ravel(), groups[:, -2], groups[:, -1]])
    return _reorder(tensor, lambda rows: heads[rows // hp.head_size] * hp.head_size + rows % hp.head_size, hp.head_size)


def _reorder(tensor: Tensor, sources: Callable[[np.ndarray], np.ndarray], reach: int) -> Tensor:
    """Row `i` is the tensor's row `sources(i)`. Rows within `reach` of one another are read together."""
    if len(tensor.shape) == 1:
        return as_float32(tensor, lambda values: values[sources(np.arange(len(values)))])

    def runs(start: int, stop: int) -> list[tuple[int, int, np.ndarray]]:
        rows = sources(np.arange(start, stop))
        near = np.split(rows, np.flatnonzero(np.abs(np.diff(rows)) > reach) + 1)
        return [(int(run.min()), int(run.max()) + 1, run) for run in near]

    def read(start: int, stop: int) -> np.ndarray:
        return np.concatenate([tensor.read(first, last)[run - first] for first, last, run in runs(start, stop)])

    def release(start: int, stop: int) -> None:
        for first, last, _ in runs(start, stop):
            tensor.release(first, last)

    return Tensor(tensor.format, tensor.shape, read, release)
