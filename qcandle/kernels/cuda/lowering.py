"""Turns a program's ops into the launches for one shape of batch."""

import functools
import math
from collections.abc import Callable
from typing import Any

from qcandle.kernels.cuda.device import Buffer
from qcandle.kernels.cuda.formats import multiplies_in_half
from qcandle.kernels.cuda.sources import Source, pack_arguments
from qcandle.kernels.cuda.workspace import COLUMNS, Shape, Workspace, padded
from qcandle.kernels.layout import STRIP
from qcandle.program import ops
from qcandle.program.expression import IDENTITY, Expression
from qcandle.program.ops import Activations, Normalization, Operand, Projection
from qcandle.program.program import Program
from qcandle.program.state import STRIPE

FUSED_TOKENS = 16  # up to this many go through the fused kernels, as one graph; more go through cuBLAS
SCRATCH = 128 << 20  # for dequantized weights
SCRATCH_ROWS = 16384
MAX_SPLITS = 32
_RESIDENT_WARPS = 14  # per multiprocessor; a little under what the fused kernel's registers allow

_ROWS = Source("rows.cu")
_NO_OPERAND = (None, 0, 0)


def matvec_source(formats: tuple, epilogues: tuple[Expression, ...], tile: int) -> Source:
    """Two formats with one epilogue are a gated pair."""
    constants = (("PARTS", len(formats)), ("GATED", len(epilogues) < len(formats)), ("TOKENS", tile))
    return Source("matvec.cu", formats, constants, epilogues)


def _attention_warps(key_size: int, value_size: int, share: int) -> int:
    return 8 if share * -(-max(key_size, value_size) // 32) * 32 > 512 else 16


def attention_source(key_size: int, value_size: int, share: int, q8: bool, latent: bool = False) -> Source:
    sizes = (("KEY_SIZE", key_size), ("SIZE", value_size), ("WARPS", _attention_warps(key_size, value_size, share)))
    return Source("attention.cu", (), (*sizes, ("SHARE", share), ("Q8", q8), ("LATENT", latent)))


def elementwise_source(expression: Expression) -> Source:
    return Source("elementwise.cu", expressions=(expression,))


def route_source(experts: int, groups: int) -> Source:
    return Source("route.cu", (), (("EXPERTS", experts), ("GROUPS", groups)))


def recurrent_source(
    size: int, by_key: bool = False, removal: bool = False, delayed: bool = False, bonus: bool = False
) -> Source:
    rule = (("BY_KEY", by_key), ("REMOVAL", removal), ("DELAYED", delayed), ("BONUS", bonus))
    return Source("recurrent.cu", (), (("SIZE", size), *rule))


class Lowering:
    def __init__(self, program: Program, space: Workspace, shape: Shape) -> None:
        self._space, self._device, self._shape = space, space.device, shape
        self.launches: list[Callable[[], None]] = []
        self._table = {"table": space.table, "table_stride": space.table_stride}
        for op in program.ops:
            if self._count((op.outs or op.inputs)[0]):
                self._lower(op)

    @functools.singledispatchmethod
    def _lower(self, op: ops.Op) -> None:
        raise NotImplementedError(f"The CUDA backend has no kernel for {type(op).__name__}.")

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

    @_lower.register
    def _embed(self, op: ops.Embed) -> None:
        space, matrix = self._space, self._space.matrices[op.table]
        self._launch(
            matrix.source, "embed", (self._shape.tokens, matrix.slabs), weights=matrix.buffer, out=op.outs[0],
            indices=space.table.address + 8 * COLUMNS.index(op.index), index_stride=space.table_stride,
            scale=float(op.scale),
        )  # fmt: skip

    @_lower.register
    def _lookup(self, op: ops.Lookup) -> None:
        """The backend uploads its rows."""

    def _normalize(self, x: Activations, norm: Normalization, out: Buffer) -> Buffer:
        run, vector = len(norm.weight), self._space.vector
        self._launch(
            _ROWS, "normalize", (self._count(x), x.width // run), 256 if run > 256 else 32, x=x, out=out, width=x.width,
            weight=vector(norm.weight), bias=vector(norm.bias), run=run, center=norm.center, eps=float(norm.eps),
        )  # fmt: skip
        return out

    @_lower.register
    def _norm(self, op: ops.Norm) -> None:
        self._normalize(op.x, op.norm, self._space.buffer(op.outs[0]))

    def _operands(self, operands: tuple[Operand, ...], width: int) -> list[tuple]:
        """As common.cuh's structs."""
        space = self._space
        return [
            (space.buffer(each), padded(each.width), width // each.width)
            if isinstance(each, Activations)
            else (space.vector(each), 0, width // each.size)
            for each in operands
        ]

    @_lower.register
    def _elementwise(self, op: ops.Elementwise) -> None:
        out = op.outs[0]
        self._launch(
            elementwise_source(op.expression), "elementwise", (self._count(out), -(-out.width // 256)),
            operands=_filled(self._operands(op.operands, out.width), ops.MAX_OPERANDS), out=out, width=out.width,
        )  # fmt: skip

    @_lower.register
    def _slice(self, op: ops.Slice) -> None:
        columns = {"width": op.x.width, "start": op.start, "count": op.count, "period": op.period}
        self._launch(_ROWS, "slice", (self._count(op.x),), x=op.x, out=op.outs[0], **columns)

    @_lower.register
    def _concatenate(self, op: ops.Concatenate) -> None:
        sizes = {"first": op.a.width // op.heads, "second": op.b.width // op.heads, "heads": op.heads}
        self._launch(_ROWS, "concatenate", (self._count(op.a),), a=op.a, b=op.b, out=op.outs[0], **sizes)

    @_lower.register
    def _select(self, op: ops.Select) -> None:
        grid = (self._shape.outputs,)
        self._launch(_ROWS, "select_rows", grid, x=op.x, out=op.outs[0], width=op.x.width, **self._table)

    @_lower.register
    def _linear(self, op: ops.Linear) -> None:
        tokens, norm, x = self._count(op.x), op.norm, self._space.buffer(op.x)
        if norm and (tokens > FUSED_TOKENS or norm.center or norm.bias is not None):
            x, norm = self._normalize(op.x, norm, self._space.rows("normalized", op.x.width)), None
        outs = dict(zip(op.projections, map(self._space.buffer, op.outs), strict=True))
        if tokens > FUSED_TOKENS:
            self._blas(outs, x, op.x.width, tokens)
            return
        single = [projection for projection in outs if len(projection.layers) == 1]
        launches = [single[first : first + 3] for first in range(0, len(single), 3)]
        for together in launches + [[projection] for projection in outs if projection not in single]:
            self._matvec({projection: outs[projection] for projection in together}, x, tokens, norm)

    @_lower.register
    def _head_linear(self, op: ops.HeadLinear) -> None:
        (heads, outputs, inputs), tokens = op.weight.shape, self._count(op.x)
        x, results = self._space.rows("heads", inputs, heads), self._space.rows("results", outputs, heads)
        regroup = functools.partial(self._launch, _ROWS, "regroup", (tokens, heads), 128)
        regroup(by_token=op.x, by_head=x, size=inputs, joins=False)
        self._matvec({Projection((ops.Dense(op.weight),)): results}, x, tokens, heads=heads)
        regroup(by_token=op.outs[0], by_head=results, size=outputs, joins=True)

    def _matvec(
        self, outs: dict[Projection, Buffer], x: Buffer, tokens: int, norm: Normalization | None = None,
        experts: Activations | None = None, copies: int = 1, heads: int = 1,
    ) -> None:  # fmt: skip
        space, tile, parts, matrices, strips = self._space, 1 if tokens == 1 or experts else 4, [], [], 0
        for projection, out in outs.items():
            for layer in projection.layers:
                matrices.append(matrix := space.matrices[layer.weight])
                operands = _filled(self._operands(projection.operands, matrix.rows), ops.MAX_EPILOGUE_OPERANDS)
                parts.append(
                    (matrix.buffer, *map(space.vector, (layer.bias, layer.scale)), out, matrix.strips, operands)
                )
            strips += matrix.strips
        unused = (0, 0, 0, 0, 0, _filled([], ops.MAX_EPILOGUE_OPERANDS))
        grid, slabs = (strips, -(-tokens // tile), heads), matrix.slabs
        # As many warps as stay resident together, each with the same number of slabs.
        most = min(max(_RESIDENT_WARPS * self._device.processors // math.prod(grid), 4), 16 if tile == 1 else 8)
        warps = -(-slabs // -(-slabs // most))
        source = matvec_source(tuple(each.format for each in matrices), tuple(each.epilogue for each in outs), tile)
        self._launch(
            source, "matvec", grid, 32 * warps, parts=parts + [unused] * (3 - len(parts)), x=x, experts=experts,
            used=experts.width if experts else 1, copies=copies, norm=norm and space.vector(norm.weight),
            eps=float(norm.eps if norm else 0), tokens=tokens, columns=matrix.columns,
        )  # fmt: skip

    def _blas(self, outs: dict[Projection, Buffer], x: Buffer, width: int, tokens: int) -> None:
        """The first product of a pair waits in the output for the second."""
        space, columns, staged = self._space, padded(width), None
        inputs, scales = space.rows("staged", columns), space.rows("scales", 1)
        dense, sums = space.memory("dense", max(SCRATCH, 4 * STRIP * columns)), space.rows("sums", SCRATCH_ROWS)
        for projection, index, layer in ((each, *pair) for each in outs for pair in enumerate(each.layers)):
            matrix, out = space.matrices[layer.weight], outs[projection]
            epilogue = projection.epilogue if index == len(projection.layers) - 1 else IDENTITY
            operands = [(out, padded(matrix.rows), 1)] * index + [_NO_OPERAND]
            operands = _filled(operands + self._operands(projection.operands, matrix.rows), ops.MAX_OPERANDS)
            half = multiplies_in_half(matrix.format)
            if staged != half:
                self._launch(_ROWS, "stage", (tokens,), 1024, x=x, out=inputs, scales=scales, width=width, half=half)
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
                    elementwise_source(epilogue), "finish", (tokens, -(-rows // 256)), operands=operands, sums=sums,
                    scales=scales, bias=space.vector(layer.bias), out=out, first=first * STRIP, rows=rows,
                    width=matrix.rows, row_scales=space.vector(layer.scale),
                )  # fmt: skip

    @_lower.register
    def _route(self, op: ops.Route) -> None:
        router, count, vector = op.router, op.scores.width, self._space.vector
        self._launch(
            route_source(count, router.groups), "route", (self._count(op.scores),), min(256, -(-count // 32) * 32),
            scores=op.scores, bias=vector(op.bias), scales=vector(op.scales), chosen=op.outs[0], weights=op.outs[1],
            used=router.used, sigmoid=router.function == "sigmoid", normalize=router.normalize,
            groups_used=router.groups_used, group_top=router.group_top,
        )  # fmt: skip

    @_lower.register
    def _experts(self, op: ops.Experts) -> None:
        space, tokens, out = self._space, self._count(op.x), op.outs[0]
        hidden = space.rows("hidden", op.down.weight.columns, op.used)
        results, slots = space.rows("results", out.width, op.used), tokens * op.used
        self._matvec({op.up: hidden}, space.buffer(op.x), slots, experts=op.chosen, copies=op.used)
        self._matvec({Projection((op.down,)): results}, hidden, slots, experts=op.chosen)
        self._launch(
            _ROWS, "mix_experts", (tokens,), x=results, weights=op.weights, out=out, width=out.width, used=op.used
        )

    @_lower.register
    def _attention(self, op: ops.Attention) -> None:
        space, tokens, cache, rope = self._space, self._count(op.q), op.cache, op.rope
        group, sizes = op.heads // cache.heads, (cache.key_size, cache.value_size)
        most, wide = 4 if tokens > FUSED_TOKENS else 1, -(-max(sizes) // 32) * 32
        share = max(n for n in range(1, most + 1) if group % n == 0 and (n == 1 or n * wide <= 1024))
        blocks, room = op.heads // share, 2 * self._device.processors
        splits = min(max(room // (blocks * tokens), 1), MAX_SPLITS)
        source = attention_source(*sizes, share, space.layout.kv_type == "q8_0", cache.latent)
        offsets = 0 if op.bias is None else op.bias.shape[1]
        arguments = {
            "bias": space.vector(op.bias), "bias_reach": offsets // 2, "bias_stride": -(-offsets // STRIP) * STRIP,
            "q": op.q, "k": op.k, "v": op.v, "out": next(iter(op.outs), None), "kv_heads": cache.heads, "group": group,
            "layer": space.layout.offsets[cache], "pages_column": len(COLUMNS) + space.groups.index(cache.group),
            "window": min(cache.window or 1 << 30, 1 << 30), "causal": op.causal, "sinks": space.vector(op.sinks),
            "partials": space.memory("partials", 4 * room * share * (wide + 2)),
            "arrivals": space.memory("arrivals", 4 * room),
            "frequencies": rope and space.vector(rope.frequencies), "pairs": rope and len(rope.frequencies),
            "interleaved": rope and rope.interleaved, "magnitude": float(rope.magnitude if rope else 1),
            "appends": bool(op.k) and self._shape.one_each, "scale": float(op.scale), "cap": float(op.cap),
            "selected": op.q.selected, "axes": rope and space.vector(rope.axes), "lookahead": op.lookahead,
            "fixed": cache.fixed, **self._table,
        }  # fmt: skip
        if op.k and not (self._shape.one_each and op.outs):
            self._launch(source, "append", (tokens, cache.heads), 64, **arguments)
        if op.outs:
            self._launch(source, "attend", (blocks, tokens, splits), 32 * _attention_warps(*sizes, share), **arguments)

    @_lower.register
    def _convolution(self, op: ops.Convolution) -> None:
        taps, channels = op.weight.shape
        self._launch(
            recurrent_source(taps), "convolution", (-(-channels // 256), self._shape.tokens), x=op.x, out=op.outs[0],
            weight=self._space.vector(op.weight), layer=self._space.layout.offsets[op.state], channels=channels,
            **self._table,
        )  # fmt: skip

    @_lower.register
    def _linear_attention(self, op: ops.LinearAttention) -> None:
        grid = (op.heads * -(-op.value_size // STRIPE), self._shape.tokens)
        source = recurrent_source(op.key_size, op.decays_by_key, bool(op.removal), op.delayed, op.bonus is not None)
        (decay, decay_stride, _), (a, b) = self._operands((op.decay,), op.heads)[0], op.removal or (None, None)
        self._launch(
            source, "linear_attention", grid, q=op.q, k=op.k, v=op.v, decay=decay, decay_stride=decay_stride,
            beta=op.beta, removal_a=a, removal_b=b, bonus=self._space.vector(op.bonus), out=op.outs[0],
            bonuses=op.outs[-1], layer=self._space.layout.offsets[op.state], heads=op.heads, key_heads=op.key_heads,
            value_size=op.value_size, tiled=op.tiled, **self._table,
        )  # fmt: skip

    @_lower.register
    def _decaying_average(self, op: ops.DecayingAverage) -> None:
        space, channels = self._space, op.k.width
        self._launch(  # it shares the source of the token shift before it
            recurrent_source(2), "decaying_average", (-(-channels // 256), self._shape.tokens), k=op.k, v=op.v,
            decay=space.vector(op.decay), bonus=space.vector(op.bonus), out=op.outs[0], channels=channels,
            layer=space.layout.offsets[op.state], **self._table,
        )  # fmt: skip


def _filled(operands: list[tuple], count: int) -> list[tuple]:
    return operands + [_NO_OPERAND] * (count - len(operands))
