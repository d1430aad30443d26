"""The arithmetic of the fused product: a few panels by a few tokens, one block at a time.

    sums[panel, token] += d * input scale * sum over groups of (group scale * dot(codes, int8 inputs)) + minimums

A vector holds four codes of each row of a panel, and the same four inputs are broadcast to all its lanes. dots.py has
the ways to multiply them.

Integer sums are exact, and each (row, token) sees the same float operations in the same order in any tile. So a result
does not depend on how many tokens were computed with it.
"""

from collections.abc import Callable
from typing import Any

from qcandle.jit import amx
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I32, Cell, Type, Value, Variable
from qcandle.kernels.cpu import dots
from qcandle.kernels.cpu.dots import EXCESS, Key
from qcandle.kernels.cpu.operands import QUADS, Operands
from qcandle.kernels.cpu.panels import Panel
from qcandle.kernels.layout import RUN, SLAB
from qcandle.quant.formats import BlockFormat, FloatFormat

Sums = dict[Key, Variable | Cell]
Between = Callable[[Value | int, int], None]
_TOTALS, _PRODUCT = 2048, amx.ROWS * amx.ROW_BYTES  # bytes
SPILL = _TOTALS + SLAB // 16 * 2 * _PRODUCT
"""Bytes of scratch memory for the totals that the registers cannot hold, and then for AMX's products."""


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
        self._panels, self._tokens = range(len(panels)), range(len(sums) // len(panels))

    def stage_excess(self) -> None:
        """For a tile of no tokens, once the other operands are staged."""
        assert isinstance(self.format, BlockFormat)
        for (panel, _), total in self._totals(self.format, [EXCESS], lambda run, runs: None).items():
            self._operands.cell(self._sources[panel][1], "excess").value = -total

    def add(self, between: Between) -> None:
        """`between(run, runs)` is called once in each round of the inner loop."""
        if isinstance(self.format, FloatFormat):
            self._add_floats(between)
            return
        if self._operands.method is dots.multiplied:
            self._multiply_tiles(self.format)
        totals = self._totals(self.format, list(self._tokens), between)
        for panel in self._panels:
            self._finish(self.format, panel, [totals[panel, token] for token in self._tokens])

    def _weights(self, panel: int, name: str, index: Any = 0, run: Any = 0) -> Value:
        return self._operands.read(*self._sources[panel], name, index, run)

    def _address(self, token: int, offset: Any) -> Value:
        return self._inputs + offset + token * self.encoding.record

    def _input(self, token: int, offset: Any, kind: Type) -> Value:
        return self.k.load(self._address(token, offset), kind).spread(self.k.lanes)

    def _add_floats(self, between: Between) -> None:
        with self.k.loop(0, RUN // QUADS) as run:
            between(run, RUN // QUADS)
            for step in range(QUADS):
                weights = [self._weights(panel, "column", step, run) for panel in self._panels]
                for token in self._tokens:
                    value = self._input(token, run * RUN + 4 * step, F32)
                    for panel, weight in enumerate(weights):
                        self._sums[panel, token].value = self.k.fma(weight, value, self._sums[panel, token].value)

    def _products(self, column: Any, panel: int) -> Value:
        return self._spill + _TOTALS + (column // self.encoding.span * len(self._panels) + panel) * _PRODUCT

    def _multiply_tiles(self, format: BlockFormat) -> None:
        """All of the block's spans, before any is read back, so that their latencies overlap."""
        tiles = amx.Tiles(self.k)
        for column in range(0, format.block, self.encoding.span):
            rights = [
                (self._operands.address(staged, "codes", column // 4), self._products(column, panel))
                for panel, (_, staged) in enumerate(self._sources)
            ]
            tiles.multiply(self._address(0, column), self.encoding.record, rights)

    def _totals(self, format: BlockFormat, tokens: list[int], between: Between) -> dict[Key, Value]:
        """The sums over the block's groups of their scales times their dot products."""
        k, operands = self.k, self._operands
        kind, totals = k.floats if operands.float_scales else k.ints, Sums()
        in_memory = format.block > self.encoding.span and crowded(k, len(self._sums))
        for panel in self._panels:
            staged = "excess" in operands.staged and EXCESS not in tokens
            first = self._weights(panel, "excess") if staged else k.constant(kind, 0)
            for token in tokens:
                place = self._spill + 4 * k.lanes * len(totals)
                totals[panel, token] = Cell(place, kind) if in_memory else k.variable(first)
                totals[panel, token].value = first
        for run in k.each(format.block // RUN, operands.unrolled and "codes" not in operands.staged):
            between(run, format.block // RUN)
            for start in range(0, RUN, self.encoding.span):
                group = run * (RUN // format.group) + start // format.group
                self._add_span(format, self._span(run, start, tokens), group, totals)
        return {key: total.value for key, total in totals.items()}

    def _span(self, run: Value | int, start: int, tokens: list[int]) -> dots.Span:
        k, encoding, winograd = self.k, self.encoding, self._operands.method is dots.winograd
        place = run * (4 * RUN // encoding.span) + 4 * start // encoding.span
        place += encoding.winograd_starts if winograd else encoding.starts
        starts = {
            token: self._input(token, place, I32)
            if token != EXCESS and (encoding.zero or winograd)
            else k.constant(k.ints, 0)
            for token in tokens
        }
        return dots.Span(
            k, self._panels, tokens, range(start // 4, (start + encoding.span) // 4),
            lambda panel, name, quad: self._weights(panel, name, quad, run),
            lambda token, quad: self._address(token, run * RUN + 4 * quad), starts, encoding.winograd,
            lambda panel: self._products(run * RUN + start, panel),
        )  # fmt: skip

    def _add_span(self, format: BlockFormat, span: dots.Span, group: Any, totals: Sums) -> None:
        k, operands, scales = self.k, self._operands, dict[int, Value]()
        for (panel, token), dot in operands.method(span):
            total = totals[panel, token]
            if not format.scales:
                total.value = k.pin(total.value + (k.join_pairs(dot) if operands.narrow else dot))
                continue
            if panel not in scales:
                scales[panel] = self._weights(panel, "scale", group)
            if operands.float_scales:
                whole = k.join_pairs(dot) if operands.narrow else dot
                total.value = k.pin(k.fma(whole.to(F32), scales[panel], total.value))
            else:
                scaled = k.dot_words(dot, scales[panel]) if operands.narrow else dot * scales[panel]
                total.value = k.pin(total.value + scaled)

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
