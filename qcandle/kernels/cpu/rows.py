"""Kernels whose task is one token's row: embedding, norms, copies, and encoding a matrix's input.

Rows are padded to whole strips, so a kernel may read and write whole vectors past a row's end. What it reads there is
arbitrary, and is masked wherever it could reach a result.
"""

import functools
import operator

from qcandle.jit.compiler import Kernel, Real
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I8, I32, Value
from qcandle.kernels.cpu.compact import arrangement, panel_of
from qcandle.kernels.cpu.encoding import Encoding, encode_integers, transposed
from qcandle.kernels.layout import RUN, SLAB, STRIP
from qcandle.quant.formats import FloatFormat, GridFormat, HeldFormat, running_form


def row_stride(width: int) -> int:
    """Bytes. The odd number of cache lines spreads a column over the cache's sets."""
    return 4 * -(-width // STRIP) * STRIP + 64


def _masked(k: Machine, row: Value, column: Value, width: int, shift: Value | None = None) -> Value:
    values = k.load(row + column * 4, k.floats)
    values = values if shift is None else values - shift
    return (k.lane_numbers() + column.to(I32) < width).where(values, 0.0) if width % STRIP else values


def _normalize(
    k: Machine, x: Value, out: Value, width: int, center: bool, weight: Value, bias: Value, eps: Value
) -> None:
    def mean(square: bool, shift: Value | None) -> Value:
        totals = [k.variable(k.zeros()) for _ in range(STRIP // k.lanes)]
        with k.loop(0, width, STRIP) as column:
            for array in (weight, bias) if square else ():  # a decode step has pushed them out of every cache
                for line in range(0, 4 * STRIP, 64):
                    k.prefetch(array + column * 4 + line)
            for part, total in enumerate(totals):
                values = _masked(k, x, column + part * k.lanes, width, shift)
                total.value = k.fma(values, values, total.value) if square else total.value + values
        return functools.reduce(operator.add, (total.value for total in totals)).fold() / width

    shift = mean(False, None) if center else None
    variance = mean(True, shift)
    factor = 1.0 / (variance + eps).sqrt() + variance * 0.0  # an overflow gives NaN, not a row of zeros
    with k.loop(0, width, k.lanes) as column:
        scaled = _masked(k, x, column, width, shift) * factor
        k.store(out + column * 4, k.fma(scaled, *(k.load(array + column * 4, k.floats) for array in (weight, bias))))


@Kernel
def normalize(
    k: Machine, width: int, run: int, center: bool, /, first: Value, last: Value, scratch: Value, *,
    x: Value, out: Value, weight: Value, bias: Value, eps: Real,
) -> None:  # fmt: skip
    with k.loop(first, last) as row, k.loop(0, width, run) as start:
        offset = row * row_stride(width) + start * 4
        _normalize(k, x + offset, out + offset, run, center, weight, bias, eps)


def _copy(k: Machine, source: Value, target: Value, count: int) -> None:
    with k.loop(0, 4 * count, 4 * k.lanes) as offset:
        k.store(target + offset, k.load(source + offset, k.floats))


@Kernel
def slice_columns(
    k: Machine, width: int, count: int, period: int, /, first: Value, last: Value, scratch: Value, *,
    x: Value, out: Value,
) -> None:  # fmt: skip
    """The first `count` of every `period` columns. Each run overwrites what the one before it wrote past its end."""
    with k.loop(first, last) as row, k.loop(0, width // period) as run:
        source = x + row * row_stride(width) + run * (4 * period)
        _copy(k, source, out + row * row_stride(width // period * count) + run * (4 * count), count)


@Kernel
def concatenate(
    k: Machine, sizes: tuple[int, int], heads: int, /, first: Value, last: Value, scratch: Value, *,
    a: Value, b: Value, out: Value,
) -> None:  # fmt: skip
    with k.loop(first, last) as row, k.loop(0, heads) as head:
        target = out + row * row_stride(heads * sum(sizes)) + head * (4 * sum(sizes))
        for part, size in zip((a, b), sizes, strict=True):
            _copy(k, part + row * row_stride(heads * size) + head * (4 * size), target, size)
            target += 4 * size


@Kernel
def group_by_head(
    k: Machine, heads: int, size: int, /, first: Value, last: Value, scratch: Value, *,
    batch: Value, x: Value, groups: Value, out: Value,
) -> None:  # fmt: skip
    """Tasks are heads. Makes rows [head][token], and for each head a group of `linear.linear`."""
    tokens = k.load_row(batch, 0, 3)[2]
    with k.loop(first, last) as head:
        k.store(groups + head * 24, k.vector([head, head * tokens, tokens]))
        with k.loop(0, tokens) as token:
            source = x + token * row_stride(heads * size) + head * (4 * size)
            _copy(k, source, out + (head * tokens + token) * row_stride(size), size)


@Kernel
def join_heads(
    k: Machine, heads: int, size: int, /, first: Value, last: Value, scratch: Value, *,
    batch: Value, x: Value, out: Value,
) -> None:  # fmt: skip
    """The inverse of `group_by_head`."""
    tokens = k.load_row(batch, 0, 3)[2]
    with k.loop(first, last) as token, k.loop(0, heads) as head:
        target = out + token * row_stride(heads * size) + head * (4 * size)
        _copy(k, x + (head * tokens + token) * row_stride(size), target, size)


@Kernel
def select(
    k: Machine, width: int, /, first: Value, last: Value, scratch: Value, *, x: Value, rows: Value, out: Value
) -> None:
    with k.loop(first, last) as row:
        _copy(k, x + k.load(rows + row * 8) * row_stride(width), out + row * row_stride(width), width)


@Kernel
def embed(
    k: Machine, held: HeldFormat, width: int, /, first: Value, last: Value, scratch: Value, *,
    table: Value, panel_bytes: Value, rows: Value, out: Value, scale: Real,
) -> None:  # fmt: skip
    """Reads the repacked matrix, so a tied embedding is held once. The wanted row is a panel's first lane.

    A negative row leaves the output as it is.
    """
    layout, format = arrangement(held), running_form(held)
    blocks = -(-width // layout.block)
    with k.loop(first, last) as token, k.loop(0, (k.load(rows + token * 8) < 0).where(0, blocks)) as block:
        row = k.load(rows + token * 8)
        stream = table + row % STRIP // k.lanes * panel_bytes
        panel = panel_of(k, held, stream + (row // STRIP * blocks + block) * (k.lanes * layout.size), row % k.lanes)
        target = out + token * row_stride(width) + block * (4 * layout.block)
        if isinstance(format, FloatFormat):
            with k.loop(0, layout.block) as column:
                k.store(target + column * 4, panel.column(column)[0] * scale)
            return
        for run in k.each(format.block // RUN, held is not format):
            for quad in range(RUN // 4):
                k.store(scratch + run * RUN + 4 * quad, panel.codes(run, quad, 0)[0])
            if isinstance(held, GridFormat):
                k.store(scratch + run * RUN, transposed(k.load(scratch + run * RUN, I8.of(RUN))))
        for group in range(format.block // format.group):
            step = (panel.d() * panel.scale(group).to(F32) if format.scales else panel.d())[0]
            offset = k.zeros() if format.m is None else panel.m()
            offset = (offset * panel.minimum(group).to(F32) if format.mins else offset)[0]
            with k.loop(group * format.group, (group + 1) * format.group, k.lanes) as column:
                levels = k.load(scratch + column, I8.of(k.lanes)).to(F32)
                k.store(target + 4 * column, (levels * step + offset) * scale)


@Kernel
def encode(
    k: Machine, encoding: Encoding, width: int, center: bool | None, /, first: Value, last: Value, scratch: Value, *,
    x: Value, rows: Value, out: Value, slab_bytes: Value, weight: Value, bias: Value, eps: Real,
) -> None:  # fmt: skip
    """Row `rows[i]` of x becomes input `i` of a product, after a norm unless `center` is None."""
    with k.loop(first, last) as token:
        source = x + k.load(rows + token * 8) * row_stride(width)
        if center is not None:
            _normalize(k, source, scratch, width, center, weight, bias, eps)
            source = scratch
        with k.loop(0, width, encoding.block) as column:
            target = (
                out
                + column // SLAB * slab_bytes
                + token * encoding.record
                + column % SLAB // encoding.block * encoding.size
            )
            if encoding.integer:
                encode_integers(k, encoding, source + column * 4, target)
            else:
                for part in range(0, encoding.block, k.lanes):
                    k.store(target + 4 * part, _masked(k, source, column + part, width))
