"""The vectors that a tile takes from one block of a panel, and unpacking them into scratch memory."""

import itertools
from typing import Any

from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I8, I16, I32, Cell, Value
from qcandle.kernels.cpu import dots
from qcandle.kernels.cpu.encoding import encoding_for, takes_signed_codes
from qcandle.kernels.cpu.panels import Panel
from qcandle.kernels.layout import RUN
from qcandle.quant.formats import BlockFormat, CompactFormat, HeldFormat, running_form

QUADS = RUN // 4


class Operands:
    """They go by name and index, in the form that `method` of dots.py wants.

    Those that are `staged` are worked out once, by `stage`, and then read from scratch memory. The others come from
    the stored block each time. An index is `run * per run + step`, and only `run` may be unknown until run time.
    """

    def __init__(self, k: Machine, held: HeldFormat, everything: bool) -> None:
        """`everything` is staged, or only the scales."""
        format, self.k, self.encoding = running_form(held), k, encoding_for(held, k.isa)
        self.format, self.unrolled = format, isinstance(held, CompactFormat)  # whether runs must be known
        counts, scales, signed = {"column": RUN}, None, False
        if isinstance(format, BlockFormat):
            scales, signed = format.scales, k.isa.dot == "pairs" and takes_signed_codes(format, k.isa)
        self.narrow = k.isa.dot == "pairs" and not signed  # dot products are pairs of int16
        # An excess is removed from a whole block at once, so its formats sum in integers in every regime.
        exact = self.narrow or signed or self.encoding.winograd
        self.float_scales = bool(scales and (scales.e4m3 or not exact))
        self.method = dots.direct
        if signed:
            self.method = dots.complemented if everything else dots.moved_signs
        elif self.encoding.winograd and everything:
            self.method = dots.winograd
        elif k.isa.many == "i8mm" and everything:
            self.method = dots.two_by_two
        elif k.isa.many == "amx" and everything and isinstance(format, BlockFormat):
            self.method = dots.multiplied
        has_excess = self.method in (dots.winograd, dots.complemented)
        if isinstance(format, BlockFormat):
            groups, quads = format.block // format.group, format.block // 4
            counts = {"codes": quads, "signs": quads * (self.method is dots.complemented), "d": 1}
            counts |= {"scale": groups if format.scales else 0, "mins": groups // 2 if format.mins else 0}
            counts |= {"m": int(format.m is not None), "excess": int(has_excess)}
        self.staged = {name: count for name, count in counts.items() if count and (everything or name == "scale")}
        self._starts = dict(zip(self.staged, itertools.accumulate(self.staged.values(), initial=0), strict=False))
        self.size = sum(self.staged.values()) * 4 * k.lanes

    def stage(self, panel: Panel, scratch: Value) -> None:
        """All but the excess, which takes a tile."""
        for name, count in self.staged.items():
            runs = count // QUADS if name in ("codes", "signs") else 1
            for run in self.k.each(runs, self.unrolled):
                for step in range(count // runs * (name != "excess")):
                    self.cell(scratch, name, run * QUADS + step).value = self._stored(panel, name, run, step)

    def read(self, panel: Panel, scratch: Value, name: str, index: Any, run: Any = 0) -> Value:
        if name in self.staged:
            return self.cell(scratch, name, run * QUADS + index).value
        return self._stored(panel, name, run, index)

    def address(self, scratch: Value, name: str, index: Any = 0) -> Value:
        return scratch + (index + self._starts[name]) * (4 * self.k.lanes)

    def cell(self, scratch: Value, name: str, index: Any = 0) -> Cell:
        real = name in ("column", "d", "m") or (name == "scale" and self.float_scales)
        return Cell(self.address(scratch, name, index), self.k.floats if real else self.k.ints)

    def _stored(self, panel: Panel, name: str, run: Any, index: int) -> Value:
        match name:
            case "column":
                return panel.column(run * QUADS + index)
            case "codes":
                return self._codes(panel, run, index)
            case "signs":
                return (panel.codes(run, index, 0).view(I8) < 0).to(I8).view(I32)
            case "mins":
                return panel.minimum(2 * index, 2)
            case "scale" if self.float_scales:
                return panel.scale(index).to(F32)
            case "scale" if self.narrow:  # both halves multiply an int16 sum
                return panel.scale(index).view(I16).pick(lane & ~1 for lane in range(2 * self.k.lanes)).view(I32)
            case "scale":
                return panel.scale(index)
        return panel.d() if name == "d" else panel.m()

    def _codes(self, panel: Panel, run: Any, quad: int) -> Value:
        encoding = self.encoding
        codes = panel.codes(run, quad, encoding.zero)
        if self.method is dots.complemented:
            return abs(codes.view(I8)).view(I32)
        if self.method is dots.winograd and quad % (encoding.span // 4) in range(0, 2 * encoding.winograd, 2):
            return codes | 0x80808080
        if self.method is dots.two_by_two:
            first, second = (panel.codes(run, each, encoding.zero) for each in (quad & ~1, quad | 1))
            return dots.paired_rows(self.k, first, second, quad % 2)
        return codes
