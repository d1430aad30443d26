"""Turns a program's ops into the launches for one shape of batch."""

import functools
from collections.abc import Callable
from typing import Any

from qcandle.kernels.cuda.device import Buffer
from qcandle.kernels.cuda.formats import multiplies_in_half
from qcandle.kernels.cuda.sources import Source, pack_arguments
from qcandle.kernels.cuda.workspace import COLUMNS, Shape, Workspace, padded
from qcandle.kernels.layout import STRIP
from qcandle.program import ops
from qcandle.program.ops import Activation, Activations, Dense, Normalization, Program

FUSED_TOKENS = 16  # up to this many go through the fused kernels, as one graph; more go through cuBLAS
SCRATCH = 128 << 20  # for dequantized weights
SCRATCH_ROWS = 16384
MAX_SPLITS = 32
_RESIDENT_WARPS = 14  # per multiprocessor; a little under what the fused kernel's registers allow

_ROWS = Source("rows.cu")
_ACTIVATIONS = (None, "silu", "gelu")


def matvec_source(formats: tuple, gated: bool, tile: int) -> Source:
    return Source("matvec.cu", formats, (("PARTS", len(formats)), ("GATED", gated), ("TOKENS", tile)))


def attention_source(size: int, share: int, q8: bool) -> Source:
    return Source("attention.cu", (), (("SIZE", size), ("SHARE", share), ("Q8", q8)))


class Lowering:
    def __init__(self, program: Program, space: Workspace, shape: Shape) -> None:
        self._space, self._device, self._shape = space, space.device, shape
        self.launches: list[Callable[[], None]] = []
        self._aliases: dict[Activations, Buffer] = {}
        for op in program.ops:
            if self._count(op.outs[0]):
                getattr(self, f"_{type(op).__name__.lower()}")(op)

    def _count(self, value: Activations) -> int:
        return self._shape.outputs if value.selected else self._shape.tokens

    def _launch(
        self, source: Source, kernel: str, grid: tuple[int, ...], threads: int = 256, /, **arguments: Any
    ) -> None:
        arguments = {name: self._space.buffer(a) if isinstance(a, Activations) else a for name, a in arguments.items()}
        x, y, z = (*grid, 1, 1)[:3]
        self.launches.append(
            self._device.launcher(source, kernel, (x, y, z), threads, pack_arguments(source, kernel, arguments))
        )

    def _embed(self, op: ops.Embed) -> None:
        space, matrix = self._space, self._space.matrices[op.table]
        self._launch(
            matrix.source, "embed", (self._shape.tokens, matrix.slabs), weights=matrix.buffer, out=op.outs[0],
            indices=space.table.address + 8 * COLUMNS.index(op.index), index_stride=space.table_stride,
            scale=float(op.scale),
        )  # fmt: skip

    def _normalize(self, x: Activations, norm: Normalization, out: Buffer) -> Buffer:
        run, vector = len(norm.weight), self._space.vector
        self._launch(
            _ROWS, "normalize", (self._count(x), x.width // run), 256 if run > 256 else 32, x=x, out=out, width=x.width,
            weight=vector(norm.weight), bias=vector(norm.bias), run=run, center=norm.center, eps=float(norm.eps),
        )  # fmt: skip
        return out

    def _norm(self, op: ops.Norm) -> None:
        self._normalize(op.x, op.norm, self._space.buffer(op.outs[0]))

    def _add(self, op: ops.Add) -> None:
        self._launch(_ROWS, "add", (self._count(op.x),), x=op.x, y=op.y, out=op.outs[0], width=op.x.width)

    def _select(self, op: ops.Select) -> None:
        table = {"table": self._space.table, "table_stride": self._space.table_stride}
        self._launch(_ROWS, "select_rows", (self._shape.outputs,), x=op.x, out=op.outs[0], width=op.x.width, **table)

    def _linear(self, op: ops.Linear) -> None:
        tokens, norm, x = self._count(op.x), op.norm, self._space.buffer(op.x)
        if norm and (tokens > FUSED_TOKENS or norm.center or norm.bias is not None):
            x, norm = self._normalize(op.x, norm, self._space.rows("normalized", op.x.width)), None
        outs = [self._space.buffer(out) for out in op.outs]
        if tokens > FUSED_TOKENS:
            self._blas(op, x, outs, tokens)
            return
        for first in range(0, len(op.layers), 3):
            layers, results = op.layers[first : first + 3], outs[first : first + 3]
            self._matvec(layers, x, results, tokens, op.activation, norm=norm, residual=op.residual, cap=op.cap)

    def _matvec(
        self, layers: tuple[Dense, ...], x: Buffer, outs: list[Buffer], tokens: int, activation: Activation | None, *,
        norm: Normalization | None = None, residual: Activations | None = None, cap: float = 0.0,
        experts: Buffer | None = None, copies: int = 1,
    ) -> None:  # fmt: skip
        space, gated, tile = self._space, len(outs) < len(layers), 1 if tokens == 1 or experts else 4
        matrices = [space.matrices[layer.weight] for layer in layers]
        parts = [
            (matrix.buffer, space.vector(layer.bias), out, matrix.strips)
            for matrix, layer, out in zip(matrices, layers, outs * len(layers), strict=False)
        ]
        grid, slabs = (sum(matrix.strips for matrix in matrices[: len(outs)]), -(-tokens // tile)), matrices[0].slabs
        # As many warps as stay resident together, each with the same number of slabs.
        most = min(max(_RESIDENT_WARPS * self._device.processors // (grid[0] * grid[1]), 4), 16 if tile == 1 else 8)
        warps = -(-slabs // -(-slabs // most))
        self._launch(
            matvec_source(tuple(matrix.format for matrix in matrices), gated, tile), "matvec", grid, 32 * warps,
            parts=parts + [(0, 0, 0, 0)] * (3 - len(parts)), x=x, residual=residual, experts=experts, copies=copies,
            norm=norm and space.vector(norm.weight), eps=float(norm.eps if norm else 0), tokens=tokens,
            columns=matrices[0].columns, activation=_ACTIVATIONS.index(activation), cap=float(cap),
        )  # fmt: skip

    def _blas(self, op: ops.Linear, x: Buffer, outs: list[Buffer], tokens: int) -> None:
        space, columns, staged = self._space, padded(op.x.width), None
        inputs, scales = space.rows("staged", columns), space.rows("scales", 1)
        dense, sums = space.memory("dense", max(SCRATCH, 4 * STRIP * columns)), space.rows("sums", SCRATCH_ROWS)
        for index, layer in enumerate(op.layers):
            matrix, last = space.matrices[layer.weight], not op.gated or index == 1
            half = multiplies_in_half(matrix.format)
            if staged != half:
                self._launch(
                    _ROWS, "stage", (tokens,), 1024, x=x, out=inputs, scales=scales, width=op.x.width, half=half
                )
                staged = half
            step = min(dense.size // (columns * (2 if half else 4)), SCRATCH_ROWS) // STRIP
            for first in range(0, matrix.strips, step):
                rows = STRIP * min(step, matrix.strips - first)
                self._launch(
                    matrix.source,
                    "dequantize",
                    (rows // STRIP, matrix.slabs),
                    32,
                    weights=matrix.strip(first),
                    out=dense,
                )
                addresses = (dense.address, inputs.address, sums.address)
                self.launches.append(functools.partial(self._device.multiply, half, *addresses, rows, tokens, columns))
                self._launch(
                    _ROWS, "finish", (tokens, -(-rows // 256)), sums=sums, scales=scales, bias=space.vector(layer.bias),
                    out=outs[0 if op.gated else index], first=first * STRIP, rows=rows, width=matrix.rows,
                    activation=_ACTIVATIONS.index(op.activation), gate=op.gated and last,
                    cap=float(op.cap if last else 0), residual=op.residual if last else None,
                )  # fmt: skip

    def _experts(self, op: ops.Experts) -> None:
        space, tokens = self._space, self._count(op.x)
        chosen, weights = (space.memory(name, 4 * space.max_tokens * op.used) for name in ("chosen", "weights"))
        hidden, results = space.rows("hidden", op.down.columns, op.used), space.rows("results", op.x.width, op.used)
        self._launch(
            _ROWS, "route", (tokens,), min(256, -(-op.scores.width // 32) * 32), scores=op.scores, chosen=chosen,
            weights=weights, experts=op.scores.width, used=op.used, normalize=op.normalize,
        )  # fmt: skip
        x, slots = space.buffer(op.x), tokens * op.used
        self._matvec((Dense(op.gate), Dense(op.up)), x, [hidden], slots, op.activation, experts=chosen, copies=op.used)
        self._matvec((Dense(op.down),), hidden, [results], slots, None, experts=chosen)
        self._launch(
            _ROWS, "mix_experts", (tokens,), x=results, weights=weights, out=op.outs[0], width=op.x.width, used=op.used
        )

    def _attention(self, op: ops.Attention) -> None:
        space, tokens, wide = self._space, self._shape.tokens, -(-op.head_size // 32) * 32
        kv_heads, group = op.k.width // op.head_size, op.q.width // op.k.width
        most = 4 if tokens > FUSED_TOKENS else 1
        share = max(n for n in range(1, most + 1) if group % n == 0 and (n == 1 or n * wide <= 1024))
        blocks, room = kv_heads * group // share, 2 * self._device.processors
        splits = min(max(room // (blocks * tokens), 1), MAX_SPLITS)
        source = attention_source(op.head_size, share, space.kv_type == "q8_0")
        arguments = {
            "q": op.q, "k": op.k, "v": op.v, "out": op.outs[0], "kv_heads": kv_heads, "group": group,
            "table": space.table, "table_stride": space.table_stride, "layer": space.layer_offsets[op],
            "pages_column": len(COLUMNS) + space.windows.index(op.window), "window": min(op.window or 1 << 30, 1 << 30),
            "partials": space.memory("partials", 4 * room * share * (wide + 2)),
            "arrivals": space.memory("arrivals", 4 * room),
            "frequencies": op.rope and space.vector(op.rope.frequencies), "pairs": op.rope and len(op.rope.frequencies),
            "interleaved": op.rope and op.rope.interleaved, "magnitude": float(op.rope.magnitude if op.rope else 1),
            "appends": self._shape.one_each, "scale": float(op.scale), "cap": float(op.cap),
        }  # fmt: skip
        if not self._shape.one_each:
            self._launch(source, "append", (tokens, kv_heads), 64, **arguments)
        self._launch(source, "attend", (blocks, tokens, splits), 256 if share * wide > 512 else 512, **arguments)
