"""The fused matrix product: one strip of 32 rows by any number of tokens, cut into tiles."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Isa, Machine
from qcandle.jit.vector import Cell, Value
from qcandle.kernels.cpu.panels import Panel
from qcandle.kernels.cpu.tile import Operands, Sums, Tile, crowded
from qcandle.kernels.layout import SLAB, STRIP, layout_of
from qcandle.quant.formats import BlockFormat, FloatFormat

Regime = Literal["one", "few", "many"]
FEW = 8  # up to this many tokens, weights are unpacked in registers; for more, once into scratch memory
TOKEN_PADDING = 8  # a tile may read, and sum into scratch, this many tokens past the last
_STAGED = SLAB * STRIP * 4  # bytes at most
SCRATCH = _STAGED + 2048
AHEAD = 2048  # bytes by which prefetches lead the reads, over all the panels
_FETCHING_TILES = 4


def tile_shape(isa: Isa, regime: Regime, format: FloatFormat | BlockFormat) -> tuple[int, int]:
    """(panels, tokens) that are summed in registers at once."""
    if regime == "one":
        return min(STRIP // isa.lanes, 4), 1
    if regime == "few":
        return 2, 4
    if isinstance(format, FloatFormat):
        return (2, 8) if isa.lanes == 16 else (4, 4) if isa.registers > 16 else (2, 6)
    return (2, 6) if isa.lanes == 16 else (4, 3) if isa.registers > 16 else (2, 4)


@contextlib.contextmanager
def _sums(k: Machine, first: Value, panels: int, tokens: int, floats: bool) -> Iterator[Sums]:
    """A tile's sums, in registers if there is room."""
    cells: Sums = {
        (p, t): Cell(first + 4 * (t * STRIP + p * k.lanes), k.floats) for t in range(tokens) for p in range(panels)
    }
    if not floats and crowded(k, len(cells)):
        yield cells
        return
    sums: Sums = {key: k.variable(cell.value) for key, cell in cells.items()}
    yield sums
    for key, cell in cells.items():
        cell.value = sums[key].value


@Kernel
def strip_product(
    k: Machine, format: FloatFormat | BlockFormat, regime: Regime, /,
    weights: Value, panel_bytes: Value, blocks: Value, inputs: Value, slab_bytes: Value,
    tokens: Value, sums: Value, scratch: Value,
) -> None:  # fmt: skip
    """sums[token][row] += strip . inputs[token]"""
    operands, (height, width) = Operands(k, format, regime == "many"), tile_shape(k.isa, regime, format)
    block_bytes, encoding, panels = k.lanes * layout_of(format).size, operands.encoding, STRIP // k.lanes
    slab_blocks, passes, floats = SLAB // encoding.block, panels // height, isinstance(format, FloatFormat)

    with k.loop(0, blocks, slab_blocks) as first:
        slab, slab_inputs = weights + first * block_bytes, inputs + first // slab_blocks * slab_bytes
        count = (blocks - first).min(slab_blocks) if slab_blocks > 1 else 1

        def source(block: Value, panel: Value) -> tuple[Panel, Value]:
            stored = Panel(k, format, slab + panel * panel_bytes + block * block_bytes)
            return stored, scratch + (block * panels + panel) * operands.size

        def prefetch(offset: Value, size: int) -> None:
            for line in range(0, size, 64):
                for panel in range(panels):
                    k.prefetch(slab + panel * panel_bytes + offset + line)

        if operands.staged:
            with k.loop(0, count) as block, k.loop(0, panels) as panel:
                operands.stage(*source(block, panel))
        with (
            k.loop(0, 1 if regime == "one" else tokens, width) as token,
            k.loop(0, passes) as part,
            _sums(k, sums + (token * STRIP + part * (height * k.lanes)) * 4, height, width, floats) as tile_sums,
        ):
            if regime == "many":  # the first few tiles fetch the next slab between them
                turn, share = token // width * passes + part, -(-slab_blocks * block_bytes // _FETCHING_TILES)
                with k.when(turn < _FETCHING_TILES):
                    prefetch(count * block_bytes + turn * share, share)
            with k.loop(0, count) as block:

                def between(run: Value, runs: int) -> None:
                    share = -(-block_bytes // (runs * passes))
                    lead = AHEAD // panels + (block_bytes if passes > 1 or operands.staged else 0)
                    prefetch(block * block_bytes + (part * runs + run) * share + lead, 0 if regime == "many" else share)

                sources = [source(block, part * height + panel) for panel in range(height)]
                block_inputs = slab_inputs + token * encoding.record + block * encoding.size
                Tile(operands, sources, block_inputs, tile_sums, scratch + _STAGED).add(between)
