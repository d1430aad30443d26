"""The arithmetic of the fused product: a few panels by a few tokens, one block at a time.

    sums[panel, token] += d * input scale * sum over groups of (group scale * dot(codes, int8 inputs)) + minimums

A vector holds four codes of each row of a panel, and the same four inputs are broadcast to all its lanes. The tile's
sums stay in registers.

Each (row, token) sees the same operations in the same order in any tile, so a result does not depend on how many
tokens were computed with it.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I16, I32, Cell, Type, Value, Variable
from qcandle.kernels.cpu.panels import Panel, encoding_for, takes_signed_codes
from qcandle.kernels.layout import RUN
from qcandle.quant.formats import BlockFormat, FloatFormat

Key = tuple[int, int]  # (panel, token)
Sums = dict[Key, Variable | Cell]
QUADS = RUN // 4


class Operands:
    """The vectors that a tile takes from one block of a panel, by name and index.

    Those that are `staged` are worked out once, by `stage`, and then read from scratch memory. The others come from
    the stored block each time. An index is `run * per run + step`, and only `run` may be unknown until run time.
    """

    def __init__(self, k: Machine, format: FloatFormat | BlockFormat, everything: bool) -> None:
        self.k, self.format, self.encoding = k, format, encoding_for(format, k.isa)
        counts, on_pairs = {"column": RUN}, k.isa.dot == "pairs"
        self.moves_signs = on_pairs and isinstance(format, BlockFormat) and takes_signed_codes(format, k.isa)
        self.narrow = on_pairs and not self.moves_signs  # dot products are pairs of int16
        scales = format.scales if isinstance(format, BlockFormat) else None
        self.float_scales = bool(scales and (scales.e4m3 or not self.narrow))  # otherwise they are int16 too
        if isinstance(format, BlockFormat):
            groups = format.block // format.group
            counts = {"codes": format.block // 4, "d": 1, "m": int(format.m is not None)}
            counts |= {"scale": groups if format.scales else 0, "mins": groups // 2 if format.mins else 0}
        self.staged = {name: count for name, count in counts.items() if count and (everything or name == "scale")}
        self._starts = dict(zip(self.staged, itertools.accumulate(self.staged.values(), initial=0), strict=False))
        self.size = sum(self.staged.values()) * 4 * k.lanes

    def stage(self, panel: Panel, scratch: Value) -> None:
        for name, count in self.staged.items():
            runs = count // QUADS if name == "codes" else 1
            with self.k.loop(0, runs) as run:
                for step in range(count // runs):
                    self._cell(scratch, name, run * QUADS + step).value = self._stored(panel, name, run, step)

    def read(self, panel: Panel, scratch: Value, name: str, index: Any, run: Any = 0) -> Value:
        if name in self.staged:
            return self._cell(scratch, name, run * QUADS + index).value
        return self._stored(panel, name, run, index)

    def _cell(self, scratch: Value, name: str, index: Any) -> Cell:
        integer = name in ("codes", "mins") or (name == "scale" and not self.float_scales)
        return Cell(
            scratch + (index + self._starts[name]) * (4 * self.k.lanes), self.k.ints if integer else self.k.floats
        )

    def _stored(self, panel: Panel, name: str, run: Any, index: int) -> Value:
        match name:
            case "column":
                return panel.column(run * QUADS + index)
            case "codes":
                return panel.codes(run, index, self.encoding.zero)
            case "mins":
                return panel.minimum(2 * index, 2)
            case "scale" if not self.float_scales:  # both halves multiply an int16 sum
                return panel.scale(index).view(I16).pick(lane & ~1 for lane in range(2 * self.k.lanes)).view(I32)
            case "scale":
                return panel.scale(index).to(F32)
        return panel.d() if name == "d" else panel.m()


def crowded(k: Machine, cells: int) -> bool:
    """Whether a tile's dot products leave too few registers for a second set of sums."""
    return 2 * cells + 6 > k.isa.registers


class Tile:
    """Adds one block's products to `sums`. `panels` holds each one's stored block and its staged operands."""

    def __init__(
        self, operands: Operands, panels: list[tuple[Panel, Value]], inputs: Value, sums: Sums, spill: Value
    ) -> None:
        self.k, self.format, self.encoding = operands.k, operands.format, operands.encoding
        self._operands, self._sources, self._inputs, self._sums, self._spill = operands, panels, inputs, sums, spill
        self._panels, self._tokens = (range(count + 1) for count in max(sums))

    def add(self, between: Callable[[Value, int], None]) -> None:
        """`between(run, runs)` is called once in each round of the inner loop."""
        k, format = self.k, self.format
        if isinstance(format, FloatFormat):
            with k.loop(0, RUN // QUADS) as run:
                between(run, RUN // QUADS)
                for step in range(QUADS):
                    for key, weight, value in self._pairs("column", run, step, F32):
                        self._sums[key].value = k.fma(weight, value, self._sums[key].value)
            return
        kind, totals = k.floats if self._operands.float_scales else k.ints, Sums()
        for index, key in enumerate(self._sums):
            in_memory = format.block > self.encoding.span and crowded(k, len(self._sums))
            totals[key] = (
                Cell(self._spill + 4 * k.lanes * index, kind) if in_memory else k.variable(k.constant(kind, 0))
            )
            totals[key].value = k.constant(kind, 0)
        with k.loop(0, format.block // RUN) as run:
            between(run, format.block // RUN)
            for start in range(0, RUN, self.encoding.span):
                self._add_span(format, run, start, totals)
        for panel in self._panels:
            self._finish(format, panel, [totals[panel, token].value for token in self._tokens])

    def _weights(self, panel: int, name: str, index: Any = 0, run: Any = 0) -> Value:
        return self._operands.read(*self._sources[panel], name, index, run)

    def _input(self, token: int, offset: Any, kind: Type) -> Value:
        return self.k.load(self._inputs + offset + token * self.encoding.record, kind).spread(self.k.lanes)

    def _pairs(self, name: str, run: Value, step: int, kind: Type) -> Iterator[tuple[Key, Value, Value]]:
        """Each (panel, token), with the panel's operand and the token's four bytes, which are spread over the lanes."""
        weights = [self._weights(panel, name, step, run) for panel in self._panels]
        for token in self._tokens:
            value = self._input(token, run * RUN + 4 * step, kind)
            for panel in self._panels:
                yield (panel, token), weights[panel], value

    def _add_span(self, format: BlockFormat, run: Value, start: int, totals: Sums) -> None:
        k, encoding, narrow = self.k, self.encoding, self._operands.narrow
        ones = k.constant(k.ints, 0x10001)

        def scale(panel: int) -> Value:
            if format.scales:
                return self._weights(panel, "scale", run * (RUN // format.group) + start // format.group)
            return ones

        place = run * (4 * RUN // encoding.span) + (4 * start // encoding.span + encoding.starts)
        starts = [self._input(token, place, I32) if encoding.zero else k.constant(k.ints, 0) for token in self._tokens]
        dots = {key: starts[key[1]] for key in totals}
        for quad in range(start // 4, (start + encoding.span) // 4):
            for key, codes, values in self._pairs("codes", run, quad, I32):
                if self._operands.moves_signs:
                    dots[key] = k.pin(dots[key] + k.dot_words(k.signed_pairs(codes, values), ones))
                else:
                    dots[key] = k.pin(k.dot(dots[key], codes, values))
        for panel in self._panels:
            factor = scale(panel)
            for total, dot in ((totals[panel, token], dots[panel, token]) for token in self._tokens):
                if self._operands.float_scales:
                    whole = k.dot_words(dot, ones) if narrow else dot
                    total.value = k.pin(k.fma(whole.to(F32), factor, total.value))
                else:
                    total.value = k.pin(total.value + (k.dot_words(dot, factor) if narrow else dot))

    def _finish(self, format: BlockFormat, panel: int, totals: list[Value]) -> None:
        """Applies the block's `d` and `m`, and the inputs' scales."""
        k, start = self.k, self.encoding.sums
        offsets = [k.constant(k.ints, 0) for _ in totals]
        for pair in range(format.mins.count // 2 if format.mins else 0):
            mins = self._weights(panel, "mins", pair)
            for token in self._tokens:
                offsets[token] = k.pin(offsets[token] + k.dot_words(mins, self._input(token, start + 4 * pair, I32)))
        d, m = self._weights(panel, "d"), None if format.m is None else self._weights(panel, "m")
        for token, total in enumerate(totals):
            value, out = total.to(F32) * d, self._sums[panel, token]
            if m is not None and format.mins:
                value = k.fma(offsets[token].to(F32), m, value)
            value = k.fma(value, self._input(token, format.block, F32), out.value)
            if m is not None and not format.mins:
                value = k.fma(m, self._input(token, start, F32), value)
            out.value = k.pin(value)
