"""The fused quantized matrix product: one strip of 32 rows by any number of tokens, cut into register tiles.

    weights   [panel][block]          a panel is one vector's worth of the strip's rows; see panels.py
    inputs    [slab][token][block]    a slab is 256 columns, quantized to int8
    sums      [token][32 rows]        float32

Each vector lane is a row, so nothing is summed across lanes. There is a kernel for each regime. `one` token is bound by
memory and streams the weights. A `few` unpack them in registers. `many` unpack each slab once into scratch memory, and
are bound by the int8 dot product.
"""

import contextlib
from collections.abc import Iterator
from typing import Literal

from qcandle.jit import amx
from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Isa, Machine
from qcandle.jit.vector import I64, Cell, Value
from qcandle.kernels.cpu import dots
from qcandle.kernels.cpu.compact import arrangement, panel_of
from qcandle.kernels.cpu.operands import Operands
from qcandle.kernels.cpu.panels import Panel
from qcandle.kernels.cpu.tile import SPILL, Sums, Tile, crowded
from qcandle.kernels.layout import SLAB, STRIP
from qcandle.quant.formats import BlockFormat, CompactFormat, FloatFormat, HeldFormat

Regime = Literal["one", "few", "many"]
REGIMES: tuple[Regime, ...] = ("one", "few", "many")
TOKEN_PADDING = 16  # a tile may read, and sum into scratch, this many tokens past the last
_STAGED = SLAB * STRIP * 4  # bytes at most
SCRATCH = _STAGED + SPILL
AHEAD = 2048  # bytes by which prefetches lead the reads, over all the panels


def most_few(isa: Isa, format: HeldFormat) -> int:
    """The most tokens for which it pays to unpack the weights again for each tile."""
    return 4 if isinstance(format, CompactFormat) else isa.few


def _slow_to_unpack(format: HeldFormat) -> bool:
    """Whether it takes more than a shift and a mask. A wider tile then pays for the time to compile it."""
    return isinstance(format, BlockFormat) and (bool(format.table) or format.codes.width not in (2, 4, 8))


def tile_shapes(isa: Isa, regime: Regime, format: HeldFormat) -> list[tuple[int, int]]:
    """(panels, tokens) that are summed in registers at once. Each later shape is for the tokens that are left."""
    if regime == "one":
        return [(1 if isinstance(format, CompactFormat) else min(STRIP // isa.lanes, 4), 1)]
    if regime == "few" and isinstance(format, CompactFormat):
        return [(1, 4), (1, 2)]
    if regime == "few":
        wide = isa.lanes == 16 and isa.dot == "vnni" and _slow_to_unpack(format)
        return [(1, 8)] * wide + [(2, 4), (2, 2)]
    if isinstance(format, FloatFormat):
        return [(2, 8) if isa.lanes == 16 else (4, 4) if isa.registers > 16 else (2, 6)]
    if isa.many == "amx":
        return [(2, amx.ROWS)]
    if isa.lanes == 16 or isa.many == "i8mm":
        return [(2, 6), (2, 2)]
    return [(4, 3)] if isa.registers > 16 else [(2, 4), (2, 2)]


def _cut(tokens: Value, shapes: list[tuple[int, int]], panels: int) -> tuple[list[tuple[Value, Value]], Value]:
    """Each shape's range of tokens, and the number of tiles in all. The last tile may pass the end."""
    ranges, start, tiles = [], tokens.code.constant(I64, 0), tokens.code.constant(I64, 0)
    padded = (tokens + (shapes[-1][1] - 1)) // shapes[-1][1] * shapes[-1][1]
    for height, width in shapes:
        count = (padded - start) // width
        ranges.append((start, start + count * width))
        start, tiles = ranges[-1][1], tiles + count * (panels // height)
    return ranges, tiles


@contextlib.contextmanager
def _sums(k: Machine, first: Value, panels: int, tokens: int, in_memory: bool) -> Iterator[Sums]:
    """A tile's sums."""
    cells: Sums = {
        (p, t): Cell(first + 4 * (t * STRIP + p * k.lanes), k.floats) for t in range(tokens) for p in range(panels)
    }
    if in_memory:
        yield cells
        return
    sums: Sums = {key: k.variable(cell.value) for key, cell in cells.items()}
    yield sums
    for key, cell in cells.items():
        cell.value = sums[key].value


class _Fetcher:
    """Prefetches each panel's weights at the pace at which they are used, so that memory is never idle."""

    _FRACTION = 16  # bits, since a round may be due a small part of a byte

    def __init__(self, k: Machine, start: Value, panel_bytes: Value, block_bytes: int, visits: Value) -> None:
        """`visits` tiles go over each block."""
        self._k, self._start, self._panel_bytes = k, start, panel_bytes
        self._per_visit = k.constant(I64, block_bytes << self._FRACTION) // visits
        self._fetched, self._due = k.variable(start), k.variable(0)

    def advance(self, blocks: Value | int, runs: int = 1) -> None:
        """By one tile's visit to `blocks / runs` blocks."""
        k = self._k
        self._due.value += self._per_visit * blocks // runs
        stop = self._start + (self._due.value >> self._FRACTION)
        with k.repeat(lambda: self._fetched.value < stop):
            for panel in range(STRIP // k.lanes):
                k.prefetch(self._fetched.value + panel * self._panel_bytes, k.isa.stream_level)
            self._fetched.value += 64


@Kernel
def strip_product(
    k: Machine, format: HeldFormat, regime: Regime, /,
    weights: Value, panel_bytes: Value, blocks: Value, inputs: Value, slab_bytes: Value,
    tokens: Value, sums: Value, scratch: Value,
) -> None:  # fmt: skip
    """sums[token][row] += strip . inputs[token]"""
    operands, shapes = Operands(k, format, regime == "many"), tile_shapes(k.isa, regime, format)
    block_bytes, encoding, panels = k.lanes * arrangement(format).size, operands.encoding, STRIP // k.lanes
    slab_blocks, floats = SLAB // encoding.block, isinstance(format, FloatFormat)
    ranges, visits = _cut(k.constant(I64, 1) if regime == "one" else tokens, shapes, panels)
    lead = (visits > 1).where(slab_blocks * block_bytes, block_bytes if operands.staged else 0) + AHEAD // panels
    fetcher = _Fetcher(k, weights + lead, panel_bytes, block_bytes, visits)

    assert slab_blocks * panels * operands.size <= _STAGED
    setup = amx.Tiles(k).configured(encoding.span) if operands.method is dots.multiplied else contextlib.nullcontext()

    with setup, k.loop(0, blocks, slab_blocks) as first:
        slab, slab_inputs = weights + first * block_bytes, inputs + first // slab_blocks * slab_bytes
        count = (blocks - first).min(slab_blocks) if slab_blocks > 1 else 1

        def source(block: Value, panel: Value) -> tuple[Panel, Value]:
            stored = panel_of(k, format, slab + panel * panel_bytes + block * block_bytes)
            return stored, scratch + (block * panels + panel) * operands.size

        def add_tiles(start: Value, stop: Value, height: int, width: int) -> None:
            in_memory = not floats and (slab_blocks == 1 or crowded(k, height * width))
            with (
                k.loop(start, stop, width) as token,
                k.loop(0, panels // height) as part,
                _sums(k, sums + (token * STRIP + part * (height * k.lanes)) * 4, height, width, in_memory) as tile_sums,
            ):
                if regime == "many":
                    fetcher.advance(count)
                with k.loop(0, count) as block:
                    tile_inputs = slab_inputs + token * encoding.record

                    def between(run: Value | int, runs: int) -> None:
                        if regime != "many":
                            fetcher.advance(1, runs)
                        elif k.isa.prefetch_inputs:
                            share = -(-width * encoding.size // runs)
                            for line in range(0, share, 64):
                                k.prefetch(tile_inputs + width * encoding.record + (block * runs + run) * share + line)

                    sources = [source(block, part * height + panel) for panel in range(height)]
                    tile = Tile(operands, sources, tile_inputs + block * encoding.size, tile_sums, scratch + _STAGED)
                    tile.add(between)

        if operands.staged:
            with k.loop(0, count) as block, k.loop(0, panels) as panel:
                operands.stage(*source(block, panel))
                if "excess" in operands.staged:
                    Tile(operands, [source(block, panel)], inputs, {}, scratch + _STAGED).stage_excess()
        for tokens_range, shape in zip(ranges, shapes, strict=True):
            add_tiles(*tokens_range, *shape)
