"""How a checkpoint's tensor becomes GGUF's. Nothing is read until rows are asked for."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from qcandle.quant.formats import F32
from qcandle.quant.tensor import Tensor

Transform = Callable[[Tensor], Tensor]


def as_float32(array: Tensor, change: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Tensor:
    """For a small tensor, all of which is read at once."""

    def read(start: int, stop: int) -> np.ndarray:
        return np.ascontiguousarray(change(array.dequantize())).reshape(array.rows, -1).view(np.uint8)[start:stop]

    return Tensor(F32, array.shape, read, array.release)


def of_values(change: Callable[[np.ndarray], np.ndarray]) -> Transform:
    return lambda array: as_float32(array, change)


def plus_one(vector: Tensor) -> Tensor:
    """Some checkpoints store a norm's weight less one."""
    return as_float32(vector, lambda values: values + 1)


def one_minus(shares: Tensor) -> Tensor:
    return as_float32(shares, lambda values: 1 - values)


def transpose(matrix: Tensor) -> Tensor:
    """GPT-2's checkpoints store [inputs, outputs]. Every read touches the whole matrix, and these are small."""
    if len(matrix.shape) == 1:
        return matrix

    def read(start: int, stop: int) -> np.ndarray:
        values = matrix.read(0, matrix.rows).view(f"u{matrix.format.size}")
        return np.ascontiguousarray(values[:, start:stop].T).view(np.uint8)

    return Tensor(matrix.format, matrix.shape[::-1], read, lambda start, stop: matrix.release(0, matrix.rows))


def interleave(head_size: int, rotated: int) -> Transform:
    """Makes neighbours of the two rows of each rotated pair, which a checkpoint holds half a head apart."""

    def sources(rows: np.ndarray) -> np.ndarray:
        within = rows % head_size
        return rows - within + np.where(within < rotated, within // 2 + within % 2 * (rotated // 2), within)

    return lambda tensor: _reorder(tensor, sources, head_size)


def ungroup(heads: int, kv_heads: int, head_size: int) -> Transform:
    """Falcon's checkpoints hold each group's queries, key and value together; GGUF holds all the queries first."""
    return gather([heads // kv_heads * head_size, head_size, head_size], 0, 1, 2)


def gather(sizes: Sequence[int], *parts: int) -> Transform:
    """Each head of a fused matrix has runs of `sizes` rows. Takes one of `parts` from every head, then the next."""

    def apply(tensor: Tensor) -> Tensor:
        runs = np.split(np.arange(tensor.shape[0]).reshape(-1, sum(sizes)), np.cumsum(sizes), axis=1)
        rows = np.concatenate([runs[part].ravel() for part in parts])
        return replace(_reorder(tensor, lambda index: rows[index], 1), shape=(len(rows), *tensor.shape[1:]))

    return apply


def reorder(order: np.ndarray, size: int, first: int = 0) -> Transform:
    """From row `first` on, run `i` of `size` rows is the checkpoint's run `order[i]`."""

    def sources(rows: np.ndarray) -> np.ndarray:
        run, within = np.divmod(np.maximum(rows - first, 0), size)
        return np.where(rows < first, rows, first + order[run] * size + within)

    return lambda tensor: _reorder(tensor, sources, size)


def reorder_columns(order: np.ndarray, size: int) -> Transform:
    """The same for the columns of a matrix of floats."""

    def apply(matrix: Tensor) -> Tensor:
        def read(start: int, stop: int) -> np.ndarray:
            runs = matrix.read(start, stop).reshape(stop - start, len(order), size * matrix.format.size)
            return runs[:, order].reshape(stop - start, -1)

        return Tensor(matrix.format, matrix.shape, read, matrix.release)

    return apply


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
