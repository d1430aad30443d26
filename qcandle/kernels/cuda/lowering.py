"""Chooses CUDA's kernels for products and attention. The other ops are lowered as on any GPU."""

import functools
import math
from typing import Any

from qcandle.kernels.cuda.sources import Source
from qcandle.kernels.cuda.workspace import CudaWorkspace
from qcandle.kernels.gpu.device import Buffer
from qcandle.kernels.gpu.lowering import FUSED_TOKENS, NO_OPERAND, Lowering, filled
from qcandle.kernels.gpu.matrix import multiplies_in_half
from qcandle.kernels.gpu.workspace import padded
from qcandle.kernels.layout import STRIP
from qcandle.program import ops
from qcandle.program.expression import IDENTITY, Expression
from qcandle.program.ops import Activations, Normalization, Projection

SCRATCH = 128 << 20  # for dequantized weights
SCRATCH_ROWS = 16384
MAX_SPLITS = 32
_RESIDENT_WARPS = 14  # per multiprocessor; a little under what the fused kernel's registers allow


def matvec_source(formats: tuple, epilogues: tuple[Expression, ...], tile: int) -> Source:
    """Two formats with one epilogue are a gated pair."""
    constants = (("PARTS", len(formats)), ("GATED", len(epilogues) < len(formats)), ("TOKENS", tile))
    return Source("matvec.cu", formats, constants, epilogues)


def _attention_warps(key_size: int, value_size: int, share: int) -> int:
    return 8 if share * -(-max(key_size, value_size) // 32) * 32 > 512 else 16


def attention_source(key_size: int, value_size: int, share: int, q8: bool, latent: bool = False) -> Source:
    sizes = (("KEY_SIZE", key_size), ("SIZE", value_size), ("WARPS", _attention_warps(key_size, value_size, share)))
    return Source("attention.cu", (), (*sizes, ("SHARE", share), ("Q8", q8), ("LATENT", latent)))


class CudaLowering(Lowering):
    _space: CudaWorkspace

    def _parts(self, outs: dict[Projection, Buffer]) -> list[tuple]:
        """Three of common.cuh's structs."""
        space, parts = self._space, list[tuple]()
        for projection, out in outs.items():
            for layer in projection.layers:
                matrix, vectors = space.matrices[layer.weight], map(space.vector, (layer.bias, layer.scale))
                operands = filled(self._operands(projection.operands, matrix.rows), ops.MAX_EPILOGUE_OPERANDS)
                parts.append((matrix.buffer, *vectors, out, matrix.strips, operands))
        return parts + [(0, 0, 0, 0, 0, filled([], ops.MAX_EPILOGUE_OPERANDS))] * (3 - len(parts))

    def _matvec(
        self, outs: dict[Projection, Buffer], x: Buffer, tokens: int, norm: Normalization | None = None,
        experts: Activations | None = None, copies: int = 1, heads: int = 1,
    ) -> None:  # fmt: skip
        space, tile = self._space, 1 if tokens == 1 or experts else 4
        matrices = [space.matrices[layer.weight] for projection in outs for layer in projection.layers]
        matrix, strips = matrices[0], sum(space.matrices[projection.layers[0].weight].strips for projection in outs)
        grid, slabs = (strips, -(-tokens // tile), heads), matrix.slabs
        # As many warps as stay resident together, each with the same number of slabs.
        most = min(max(_RESIDENT_WARPS * space.device.processors // math.prod(grid), 4), 16 if tile == 1 else 8)
        warps = -(-slabs // -(-slabs // most))
        source = matvec_source(tuple(each.format for each in matrices), tuple(each.epilogue for each in outs), tile)
        self._launch(
            source, "matvec", grid, 32 * warps, parts=self._parts(outs), x=x, experts=experts,
            used=experts.width if experts else 1, copies=copies, norm=norm and space.vector(norm.weight),
            eps=float(norm.eps if norm else 0), tokens=tokens, columns=matrix.columns,
        )  # fmt: skip

    def _matmul(self, outs: dict[Projection, Buffer], x: Buffer, width: int, tokens: int) -> None:
        """Through cuBLAS. The first product of a pair waits in the output for the second."""
        space, columns, staged = self._space, padded(width), None
        inputs, scales = space.rows("staged", columns), space.rows("scales", 1)
        dense, sums = space.memory("dense", max(SCRATCH, 4 * STRIP * columns)), space.rows("sums", SCRATCH_ROWS)
        for projection, index, layer in ((each, *pair) for each in outs for pair in enumerate(each.layers)):
            matrix, out = space.matrices[layer.weight], outs[projection]
            epilogue = projection.epilogue if index == len(projection.layers) - 1 else IDENTITY
            operands = [(out, padded(matrix.rows), 1)] * index + [NO_OPERAND]
            operands = filled(operands + self._operands(projection.operands, matrix.rows), ops.MAX_OPERANDS)
            half = multiplies_in_half(matrix.format)
            if staged != half:
                self._launch(
                    Source.rows(), "stage", (tokens,), 1024, x=x, out=inputs, scales=scales, width=width, half=half
                )
                staged = half
            step = min(dense.size // (columns * (2 if half else 4)), SCRATCH_ROWS) // STRIP
            for first in range(0, matrix.strips, step):
                rows = STRIP * min(step, matrix.strips - first)
                self._launch(
                    Source.matrix(matrix.format),
                    "dequantize",
                    (rows // STRIP, matrix.slabs),
                    32,
                    weights=matrix.strip(first),
                    out=dense,
                )
                addresses = (dense.address, inputs.address, sums.address)
                self.launches.append(functools.partial(space.device.multiply, half, *addresses, rows, tokens, columns))
                self._launch(
                    Source.elementwise(epilogue), "finish", (tokens, -(-rows // 256)), operands=operands, sums=sums,
                    scales=scales, bias=space.vector(layer.bias), out=out, first=first * STRIP, rows=rows,
                    width=matrix.rows, row_scales=space.vector(layer.scale),
                )  # fmt: skip

    def _attend(self, op: ops.Attention, arguments: dict[str, Any]) -> None:
        space, tokens, cache = self._space, self._count(op.q), op.cache
        group, sizes = op.heads // cache.heads, (cache.key_size, cache.value_size)
        most, wide = 4 if tokens > FUSED_TOKENS else 1, -(-max(sizes) // 32) * 32
        share = max(n for n in range(1, most + 1) if group % n == 0 and (n == 1 or n * wide <= 1024))
        blocks, room = op.heads // share, 2 * space.device.processors
        splits = min(max(room // (blocks * tokens), 1), MAX_SPLITS)
        source = attention_source(*sizes, share, space.layout.kv_type == "q8_0", cache.latent)
        arguments |= {
            "partials": space.memory("partials", 4 * room * share * (wide + 2)),
            "arrivals": space.memory("arrivals", 4 * room),
        }
        if op.k and not (self._shape.one_each and op.outs):
            self._launch(source, "append", (tokens, cache.heads), 64, **arguments)
        if op.outs:
            self._launch(source, "attend", (blocks, tokens, splits), 32 * _attention_warps(*sizes, share), **arguments)
