"""The fused matrix product: one strip of 32 rows by any number of tokens.

One tile generator serves decoding, small batches and prompts. Each (row, token) sees the same operations in the same
order in all three, so a result does not depend on how many tokens were computed with it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal

from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Isa, Machine
from qcandle.jit.vector import F32, I16, I32, Type, Value, Variable
from qcandle.kernels.cpu.panels import Panel, encoding_for, takes_signed_codes
from qcandle.kernels.layout import SLAB, STRIP, layout_of
from qcandle.quant.formats import BlockFormat, FloatFormat

Regime = Literal["one", "few", "many"]
FEW = 8  # up to this many tokens, weights are unpacked in registers; for more, once into scratch memory
TOKEN_PADDING = 8  # a tile may read, and sum into scratch, this many tokens past the last
SCRATCH = SLAB * STRIP * 4
AHEAD = 4096  # bytes by which prefetches lead the reads


def tile(isa: Isa, regime: Regime, format: FloatFormat | BlockFormat) -> tuple[int, int]:
    """(panels, tokens) that are summed in registers at once."""
    whole = STRIP // isa.lanes
    if regime == "one":
        return min(whole, 4), 1
    if regime == "few":
        return (2, 4) if isa.registers > 16 or isinstance(format, FloatFormat) else (1, 4)
    if isinstance(format, FloatFormat):
        return (2, 8) if isa.lanes == 16 else (4, 4) if isa.registers > 16 else (2, 6)
    return (2, 6) if isa.lanes == 16 else (4, 3) if isa.registers > 16 else (2, 4)


class Operands:
    """The vectors that the product takes from a panel, by name and index."""

    def __init__(self, k: Machine, format: FloatFormat | BlockFormat) -> None:
        self.k, self.format, self.encoding = k, format, encoding_for(format, k.isa)
        self.counts = {"column": 32}
        if isinstance(format, BlockFormat):
            groups = format.block // format.group
            self.counts = {
                "codes": format.block // 4, "d": 1, "m": format.m is not None,
                "scale": groups if format.scales else 0, "mins": groups // 2 if format.mins else 0,
            }  # fmt: skip
        self._starts = dict(zip(self.counts, itertools.accumulate(self.counts.values(), initial=0), strict=False))
        self.size = sum(self.counts.values()) * STRIP * 4  # of an unpacked block

    def packed(self, panel: Panel, name: str, index: int) -> Value:
        match name:
            case "column":
                return panel.column(index)
            case "codes":
                return panel.codes(index, self.encoding.zero)
            case "mins":
                return panel.minimum(2 * index, 2)
            case "scale" if self.k.isa.dot == "pairs":  # both halves multiply an int16 sum
                return panel.scale(index).to(I32).view(I16).pick(lane & ~1 for lane in range(16)).view(I32)
            case "scale":
                return panel.scale(index).to(F32)
        return panel.d() if name == "d" else panel.m()

    def address(self, block: Value, row: Value, name: str, index: int | Value) -> Value:
        """Unpacked, a panel's vectors are adjacent."""
        return block + row * (self.size // STRIP) + (index + self._starts[name]) * (4 * self.k.lanes)

    def unpacked(self, block: Value, row: Value, name: str, index: int | Value) -> Value:
        integer = name in ("codes", "mins") or (name == "scale" and self.k.isa.dot == "pairs")
        return self.k.load(self.address(block, row, name, index), self.k.ints if integer else self.k.floats)


class Tile:
    """Adds one block's products to `sums[panel, token]`."""

    def __init__(
        self, operands: Operands, weights: Callable[[int, str, Any], Value], inputs: Value,
        sums: dict[tuple[int, int], Variable], rolled: bool, between: Callable[[int, int], None],
    ) -> None:  # fmt: skip
        self.k, self.format, self.encoding = operands.k, operands.format, operands.encoding
        self._weights, self._inputs, self._sums, self._rolled, self._between = weights, inputs, sums, rolled, between
        self._panels, self._tokens = (range(count + 1) for count in max(sums))

    def add(self) -> None:
        if isinstance(self.format, FloatFormat):
            self._add_floats()
        else:
            self._add_integers(self.format)

    def _each(self, count: int, body: Callable[[Any], None]) -> None:
        if self._rolled:
            with self.k.loop(0, count) as index:
                self._between(0, 1)
                body(index)
        else:
            for step in range(count):
                self._between(step, count)
                body(step)

    def _pairs(self, name: str, index: Any, offset: Any, kind: Type) -> Iterator[tuple[tuple[int, int], Value, Value]]:
        """Each (panel, token), with the panel's operand and the token's, which is spread over the lanes."""
        weights = [self._weights(panel, name, index) for panel in self._panels]
        for token in self._tokens:
            value = self._input(token, offset, kind)
            for panel in self._panels:
                yield (panel, token), weights[panel], value

    def _input(self, token: int, offset: Any, kind: Type) -> Value:
        return self.k.load(self._inputs + offset + token * self.encoding.record, kind).spread(self.k.lanes)

    def _add_floats(self) -> None:
        def add_columns(part: Any) -> None:
            for column in (part * 8 + i for i in range(8)):
                for key, weight, value in self._pairs("column", column, column * 4, F32):
                    self._sums[key].value = self.k.fma(weight, value, self._sums[key].value)

        self._each(4, add_columns)

    def _add_integers(self, format: BlockFormat) -> None:
        k, encoding, narrow = self.k, self.encoding, self.k.isa.dot == "pairs"
        zero, span = k.constant(k.ints, 0), min(encoding.span, 32)
        totals = {key: k.variable(k.zeros() if format.scales and not narrow else zero) for key in self._sums}

        def add_span(index: Any, scales: list[Value] | None) -> None:
            starts = [self._input(t, index * 4 + encoding.starts, I32) if encoding.zero else zero for t in self._tokens]
            dots = {key: starts[key[1]] for key in totals}
            for quad in (index * (span // 4) + i for i in range(span // 4)):
                for key, codes, values in self._pairs("codes", quad, quad * 4, I32):
                    if narrow and takes_signed_codes(format, k.isa):
                        dots[key] += k.dot_words(
                            k.signed_pairs(codes, values), scales[key[0]] if scales else zero + 0x10001
                        )
                    else:
                        dots[key] = k.dot(dots[key], codes, values)
            for key, dot in dots.items():
                if narrow and not takes_signed_codes(format, k.isa):
                    totals[key].value += k.dot_words(dot, scales[key[0]] if scales else zero + 0x10001)
                elif scales and not narrow:
                    totals[key].value = k.fma(dot.to(F32), scales[key[0]], totals[key].value)
                else:
                    totals[key].value += dot

        def add_run(run: Any) -> None:
            for index in (run * (32 // span) + i for i in range(32 // span)):
                group = index * span // format.group
                add_span(index, [self._weights(p, "scale", group) for p in self._panels] if format.scales else None)

        self._each(format.block // 32, add_run)

        offsets = dict.fromkeys(totals, zero)
        for pair in range(format.mins.count // 2 if format.mins else 0):
            for key, mins, sums in self._pairs("mins", pair, encoding.sums + 4 * pair, I32):
                offsets[key] += k.dot_words(mins, sums)
        for key, d, scale in self._pairs("d", 0, format.block, F32):
            value = totals[key].value.to(F32) * d
            if format.mins:
                value = k.fma(offsets[key].to(F32), self._weights(key[0], "m", 0), value)
            self._sums[key].value = k.fma(value, scale, self._sums[key].value)
        if format.m is not None and not format.mins:
            for key, m, total in self._pairs("m", 0, encoding.sums, F32):
                self._sums[key].value = k.fma(m, total, self._sums[key].value)


@contextlib.contextmanager
def _in_registers(k: Machine, first: Value, panels: int, tokens: int) -> Iterator[dict[tuple[int, int], Variable]]:
    addresses = {(p, t): first + 4 * (t * STRIP + p * k.lanes) for t in range(tokens) for p in range(panels)}
    sums = {key: k.variable(k.load(address, k.floats)) for key, address in addresses.items()}
    yield sums
    for key, address in addresses.items():
        k.store(address, sums[key].value)


@Kernel
def strip_product(
    k: Machine, format: FloatFormat | BlockFormat, regime: Regime, /,
    weights: Value, blocks: Value, inputs: Value, slab_bytes: Value, tokens: Value, sums: Value, scratch: Value,
) -> None:  # fmt: skip
    """sums[token][row] += strip . inputs[token]"""
    operands, (panels, width), rolled = Operands(k, format), tile(k.isa, regime, format), regime == "many"
    block_bytes, slab_blocks = STRIP * layout_of(format).size, SLAB // operands.encoding.block
    passes = STRIP // (panels * k.lanes)
    with k.loop(0, blocks, slab_blocks) as first:
        slab, slab_inputs = weights + first * block_bytes, inputs + first // slab_blocks * slab_bytes
        count = (blocks - first).min(slab_blocks) if slab_blocks > 1 else 1
        if rolled:
            with k.loop(0, count) as block, k.loop(0, STRIP, k.lanes) as row:
                panel = Panel(k, format, slab + block * block_bytes, row)
                for name, number in operands.counts.items():
                    for index in range(number):
                        k.store(
                            operands.address(scratch + block * operands.size, row, name, index),
                            operands.packed(panel, name, index),
                        )
        next_slab = slab + count * block_bytes
        with (
            k.loop(0, 1 if regime == "one" else tokens, width) as token,
            k.loop(0, passes) as part,
            _in_registers(k, sums + (token * STRIP + part * (panels * k.lanes)) * 4, panels, width) as registers,
        ):
            if rolled:  # the first few tiles fetch the next slab between them
                lines = 10
                ahead = next_slab + (token // width * passes + part) * (64 * lines)
                with k.when(ahead < next_slab + slab_blocks * block_bytes):
                    for line in range(lines):
                        k.prefetch(ahead + 64 * line)
            with k.loop(0, count) as block:
                rows, stored = [(part * panels + p) * k.lanes for p in range(panels)], slab + block * block_bytes

                def read(panel: int, name: str, index: Any) -> Value:
                    if rolled:
                        return operands.unpacked(scratch + block * operands.size, rows[panel], name, index)
                    return operands.packed(Panel(k, format, stored, rows[panel]), name, index)

                def prefetch(step: int, steps: int) -> None:
                    lines = 0 if rolled else -(-block_bytes // (64 * passes))
                    for line in range(lines * step // steps, lines * (step + 1) // steps):
                        k.prefetch(stored + part * (64 * lines) + (max(AHEAD, block_bytes) + 64 * line))

                block_inputs = slab_inputs + token * operands.encoding.record + block * operands.encoding.size
                Tile(operands, read, block_inputs, registers, rolled, prefetch).add()
