"""Writes a format's description as the C++ struct that the kernels are specialized with."""

import functools
from collections.abc import Iterable

import numpy as np

from qcandle.kernels.gpu.matrix import multiplies_in_half, slab_words
from qcandle.kernels.gpu.source import gather_bits
from qcandle.kernels.layout import layout_of
from qcandle.quant.formats import BlockFormat, FloatFormat


def _switch(signature: str, cases: Iterable[str]) -> str:
    """Kernels call these with constants, so the switch is resolved when they are compiled."""
    *first, last = cases
    listed = "".join(f"case {index}: return {case};\n" for index, case in enumerate(first))
    return f"static INLINE {signature} {{ switch (i) {{\n{listed}default: return {last}; }} }}"


def _block_members(format: BlockFormat) -> list[str]:
    layout, groups = layout_of(format), range(format.block // format.group)
    quads = [gather_bits(layout.quad(index)) for index in range(format.block // 4)]
    if format.table:
        table = ", ".join(f"{word:#x}u" for word in np.array((format.table + (0,) * 16)[:16], np.int8).view("<u4"))
        quads = [f"look_up({quad}, {table})" for quad in quads]
    scales, minimums = ["1"], ["1"]
    if field := format.scales:
        pattern = "(signed char){}" if field.signed else f"(int){{}} - {field.zero}"
        pattern = "e4m3({})" if field.e4m3 else pattern
        scales = [pattern.format(gather_bits(layout.scale(group))) for group in groups]
    if format.mins:
        minimums = [f"-(int){gather_bits(layout.minimum(group))}" for group in groups]
    return [
        f"static constexpr int GROUP = {min(format.group, 32)};",
        f"static constexpr int ZERO = {0 if format.codes.signed else format.codes.zero};",
        f"static constexpr float UNIT = {float(format.unit)}f;",
        _switch("int quad(const unsigned* w, int i)", quads),
        _switch("int scale(const unsigned* w, int i)", scales),
        _switch("int minimum(const unsigned* w, int i)", minimums),
    ]


@functools.cache
def struct_body(format: FloatFormat | BlockFormat) -> str:
    layout, floats = layout_of(format), isinstance(format, FloatFormat)
    stores = "".join(
        f"store({word}, {gather_bits(layout.repacked(word), 'load({})')});\n" for word in range(layout.words)
    )
    offsets = [str(offset + byte) for offset, size in layout.scalars for byte in range(size)]
    members = [
        f"static constexpr bool FLOAT = {int(floats)};",
        f"static constexpr int BLOCK = {layout.block}, FILE_SIZE = {layout.file_size}, HEAD = {layout.head};",
        f"static constexpr int BLOCK_WORDS = {layout.words}, WORDS = {slab_words(format)};",
        f"static constexpr int EXPONENT_BITS = {5 if multiplies_in_half(format) else 8};",
        _switch("int scalar_offset(int i)", ["i"] if floats or not offsets else offsets),
        f"template <class Load, class Store> static INLINE void repack(Load load, Store store) {{\n{stores}}}",
    ]
    return "\n".join(members + (_block_members(format) if isinstance(format, BlockFormat) else []))
