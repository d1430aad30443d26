"""Large products of float matrices, `a.T @ b`, in integer arithmetic.

Both sides are rounded with a scale for each column's run of rows. The scale follows the run's Euclidean length, so by
the Cauchy-Schwarz inequality no sum can overflow. There are two precisions:

    bytes   64 rows a run, an error of 1% in each value. For covariances, which sum thousands of tokens and are damped
    words   128 rows a run, an error of 0.01%. For the original model's activations

    packed  [panel of 16 columns][run]{[step][column] four bytes or two words, [column] scale, [column] start}

Small matrices, and processors other than x86, are left to BLAS.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from qcandle.base import system
from qcandle.calibration.workers import Workers, runs
from qcandle.jit import isa
from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I8, I16, I32, Value

SMALLEST = 512  # columns, below which packing costs more than it saves
_PANEL, _LINE = 16, 64  # columns, and the bytes of one step of them
_STEPS = 256  # that are packed at a time, so that a panel stays in L1
_TASK = 256  # columns


class Precision(NamedTuple):
    values: int  # in 32 bits
    steps: int  # in a run
    peak: int  # the largest code
    length: int  # the longest vector of codes in one sum, less what rounding may add

    @property
    def record(self) -> int:
        return _LINE * (self.steps + 2)


# x86 multiplies unsigned bytes by signed ones, so one side is raised by `peak`, and the sums start from less. Without
# VNNI two products must fit in int16, and a lane has two such sums.
BYTES = Precision(values=4, steps=16, peak=90, length=178)
WORDS = Precision(values=2, steps=64, peak=32767, length=46300)


@Kernel
def _pack(
    k: Machine, precision: Precision, raised: bool, contiguous: bool, /, panels: Value, *,
    values: Value, row_bytes: Value, column_bytes: Value, count: Value, out: Value, scratch: Value,
) -> None:  # fmt: skip
    """`count` runs of each column. `scratch` holds a vector for each row of a run."""
    size, bits, rows = 4 * k.lanes, 32 // precision.values, precision.values * precision.steps
    offset = k.constant(I8.of(size), precision.peak).view(I32)
    with k.loop(0, count) as run, k.loop(0, panels * _PANEL, k.lanes) as column:
        source = values + run * rows * row_bytes + column * column_bytes
        target = out + (column // _PANEL * count + run) * precision.record + column % _PANEL * 4
        peak, *squares = (k.variable(k.zeros()) for _ in range(3))
        with k.loop(0, rows, 4) as first:
            for index in range(4):
                at = source + (first + index) * row_bytes
                lanes = (k.load(at + column_bytes * lane, F32) for lane in range(k.lanes))
                x = k.load(at, k.floats) if contiguous else k.vector(list(lanes))
                k.store(scratch + (first + index) * size, x)
                peak.value, squares[index // 2].value = peak.value.max(abs(x)), k.fma(x, x, squares[index // 2].value)
        low, high = (each.value for each in squares)
        length = (low.max(high) if precision is BYTES else low + high).sqrt()
        scale = (peak.value / precision.peak + 1e-30).max(length / precision.length) + (low + high) * 0.0  # keeps NaN
        inverse, excess = 1.0 / scale, k.variable(k.constant(k.ints, 0))
        with k.loop(0, precision.steps) as step:
            codes = k.constant(k.ints, 0)
            for index in range(precision.values):
                code = k.round_to_int(k.load(scratch + (step * precision.values + index) * size, k.floats) * inverse)
                codes |= ((code + precision.peak * raised) & (1 << bits) - 1) << bits * index
            k.store(target + step * _LINE, codes)
            if precision is BYTES:
                excess.value = k.dot(excess.value, offset, codes)
        k.store(target + precision.steps * _LINE, scale)
        k.store(target + (precision.steps + 1) * _LINE, -excess.value.view(I16 if k.isa.dot == "pairs" else I32))


@Kernel
def _multiply(
    k: Machine, precision: Precision, /, count: Value, *,
    a: Value, a_panels: Value, b: Value, first: Value, last: Value, out: Value, row_bytes: Value, scratch: Value,
) -> None:  # fmt: skip
    """Adds to `out` the products of `a` with panels `first` to `last` of `b`, whose columns are the vector lanes."""
    vectors, height = range(0, _LINE, 4 * k.lanes), _PANEL if k.lanes == _PANEL else 4
    dot, scales = k.dot if precision is BYTES else k.add_dot_words, precision.steps * _LINE
    with k.loop(first, last) as b_panel, k.loop(0, a_panels) as a_panel:
        corner = out + a_panel * _PANEL * row_bytes + b_panel * _LINE
        with k.loop(0, _PANEL) as row:
            k.prefetch(corner + row * row_bytes, 2)
            for vector in vectors:
                k.store(scratch + row * _LINE + vector, k.zeros())
        with k.loop(0, count) as run, k.loop(0, _PANEL, height) as top:
            left = a + (a_panel * count + run) * precision.record + top * 4
            right = b + (b_panel * count + run) * precision.record
            starts = (k.load(left + scales + _LINE + 4 * row, I32).spread(k.lanes) for row in range(height))
            sums = [[k.variable(start) for _ in vectors] for start in starts]
            with k.loop(0, scales, 4 * _LINE) as steps:
                for step in range(0, 4 * _LINE, _LINE):
                    columns = [k.load(right + steps + (step + vector), k.ints) for vector in vectors]
                    for index, totals in enumerate(sums):
                        codes = k.load(left + steps + (step + 4 * index), I32).spread(k.lanes)
                        for total, others in zip(totals, columns, strict=True):
                            total.value = k.pin(dot(total.value, others, codes))
            for index, totals in enumerate(sums):
                for total, vector in zip(totals, vectors, strict=True):
                    whole = k.join_pairs(total.value) if precision is BYTES and k.isa.dot == "pairs" else total.value
                    scale = k.load(right + scales + vector, k.floats) * k.load(left + scales + 4 * index, F32)
                    cell = scratch + (top + index) * _LINE + vector
                    k.store(cell, k.fma(whole.to(F32), scale, k.load(cell, k.floats)))
        with k.loop(0, _PANEL) as row:
            for vector in vectors:
                cell = corner + row * row_bytes + vector
                k.store(cell, k.load(cell, k.floats) + k.load(scratch + row * _LINE + vector, k.floats))


def suits(*columns: int) -> bool:
    """Whether matrices of these widths are multiplied in integers."""
    return isa.current().family == "x86" and all(count >= SMALLEST and count % _PANEL == 0 for count in columns)


def _packed(x: np.ndarray, precision: Precision, raised: bool, buffer: np.ndarray, workers: Workers) -> np.ndarray:
    """uint8 [panels, runs, record], in `buffer`."""
    x, rows = x.astype(np.float32, copy=False), precision.values * precision.steps
    x = np.pad(x, ((0, -len(x) % rows), (0, 0))) if len(x) % rows else x
    shape = x.shape[1] // _PANEL, len(x) // rows, precision.record
    packed, kernel = np.ndarray(shape, np.uint8, buffer), _pack(isa.current(), precision, raised, x.strides[1] == 4)

    def work(panels: slice) -> None:
        kernel(
            panels.stop - panels.start, values=x[:, panels.start * _PANEL : panels.stop * _PANEL], count=shape[1],
            row_bytes=x.strides[0], column_bytes=x.strides[1], out=packed[panels],
            scratch=np.empty((rows, _LINE), np.uint8),
        )  # fmt: skip

    workers.each(work, len(packed), 4 * _TASK // _PANEL)
    return packed


def _add_part(
    out: np.ndarray, left: np.ndarray, right: np.ndarray, how: Precision, half: bool, workers: Workers
) -> None:
    kernel = _multiply(isa.current(), how)

    def work(rows: slice) -> None:
        own = left[rows.start // _PANEL : rows.stop // _PANEL]
        kernel(
            left.shape[1], a=own, a_panels=len(own), b=right, first=rows.start // _PANEL * half, last=len(right),
            out=out[rows], row_bytes=out.strides[0], scratch=np.empty((_PANEL, _LINE), np.uint8),
        )  # fmt: skip

    workers.each(work, len(out), _TASK)


def _add(out: np.ndarray, a: np.ndarray, b: np.ndarray, how: Precision, half: bool, workers: Workers) -> None:
    """With `half`, each task's rows start at the diagonal."""
    if not suits(*out.shape):

        def work(rows: slice) -> None:
            out[rows, rows.start * half :] += a[:, rows].T @ b[:, rows.start * half :]

        workers.each(work, len(out), _TASK)
        return
    buffers = [system.allocate(columns // _PANEL * (_STEPS // how.steps) * how.record) for columns in out.shape]
    for part in runs(len(a), _STEPS * how.values):
        left = _packed(a[part], how, False, buffers[0], workers)
        _add_part(out, left, _packed(b[part], how, how is BYTES, buffers[1], workers), how, half, workers)


def cross(a: np.ndarray, b: np.ndarray, workers: Workers, precision: Precision = BYTES) -> np.ndarray:
    """a.T @ b, for float32 matrices with any strides."""
    assert len(a) == len(b)
    columns = a.shape[1]
    if columns % _PANEL and suits(columns - columns % _PANEL, b.shape[1]):  # any number of tokens
        a = np.pad(a.T, ((0, -columns % _PANEL), (0, 0))).T
    out = np.zeros((a.shape[1], b.shape[1]), np.float32)
    _add(out, a, b, precision, False, workers)
    return out[:columns]


def add_gram(out: np.ndarray, parts: Iterable[np.ndarray], workers: Workers) -> None:
    """Adds each `x.T @ x` to a symmetric matrix. It is that of the rounded values, and so positive semidefinite."""
    for x in parts:
        assert out.shape == (x.shape[1],) * 2 and out.dtype == np.float32 and out.flags.c_contiguous
        _add(out, x, x, BYTES, True, workers)

    def mirror(columns: slice) -> None:
        for rows in runs(len(out), _TASK)[columns.start // _TASK + 1 :]:
            out[rows, columns] = out[columns, rows].T

    workers.each(mirror, len(out), _TASK)
