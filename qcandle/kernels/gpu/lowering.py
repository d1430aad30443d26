"""Turns a program's ops into the launches for one shape of batch."""

import abc
import functools
from typing import Any

from qcandle.kernels.gpu.device import Buffer, Launch
from qcandle.kernels.gpu.host_calls import HostCall
from qcandle.kernels.gpu.source import KernelSource
from qcandle.kernels.gpu.workspace import COLUMNS, Shape, Workspace, padded
from qcandle.kernels.layout import STRIP
from qcandle.program import ops
from qcandle.program.ops import Activations, Normalization, Operand, Projection
from qcandle.program.program import Program
from qcandle.program.state import STRIPE

FUSED_TOKENS = 16  # up to this many go through the kernels for decoding
NO_OPERAND = (None, 0, 0)


class Lowering(abc.ABC):
    """A backend supplies products and attention. For a kernel of its own for another op, it overrides that method."""

    def __init__(self, program: Program, space: Workspace, shape: Shape) -> None:
        self._space, self._shape, self._sources = space, shape, space.sources
        self.launches: list[Launch] = []
        self._rows = space.sources.rows()
        self._table = {"table": space.table, "table_stride": space.table_stride}
        methods: dict[type[ops.Op], Any] = {
            ops.Embed: self._embed, ops.Norm: self._norm, ops.Elementwise: self._elementwise,
            ops.Slice: self._slice, ops.Concatenate: self._concatenate, ops.Select: self._select,
            ops.Linear: self._linear, ops.HeadLinear: self._head_linear, ops.Route: self._route,
            ops.Experts: self._experts, ops.Attention: self._attention, ops.Convolution: self._convolution,
            ops.LinearAttention: self._linear_attention, ops.DecayingAverage: self._decaying_average,
            ops.OnHost: self._on_host,
        }  # fmt: skip
        for op in program.ops:
            if type(op) is not ops.Lookup and self._count((op.outs or op.inputs)[0]):  # the host makes a lookup's rows
                methods[type(op)](op)

    @abc.abstractmethod
    def _matvec(
        self, outs: dict[Projection, Buffer], x: Buffer, tokens: int, norm: Normalization | None = None,
        experts: Activations | None = None, copies: int = 1, heads: int = 1,
    ) -> None:  # fmt: skip
        """Up to three single products or one gated pair, with their epilogues, after any RMS `norm` of x.

        With `experts`, output row `i` comes from the expert in slot `i` and input row `i // copies`. With several
        `heads`, each has its own matrix, and rows are [head][token].
        """

    @abc.abstractmethod
    def _matmul(self, outs: dict[Projection, Buffer], x: Buffer, width: int, tokens: int) -> None:
        """Any products of more than `FUSED_TOKENS`, with their epilogues."""

    @abc.abstractmethod
    def _attend(self, op: ops.Attention, arguments: dict[str, Any]) -> None:
        """Appends any keys and values to the cache, and attends if the op has an output."""

    def _count(self, value: Activations) -> int:
        return self._shape.outputs if value.selected else self._shape.tokens

    def _launch(
        self, source: KernelSource, kernel: str, grid: tuple[int, ...], threads: int = 256, /, **arguments: Any
    ) -> None:
        arguments = {name: self._space.buffer(a) if isinstance(a, Activations) else a for name, a in arguments.items()}
        x, y, z = (*grid, 1, 1)[:3]
        self.launches.append(self._space.launcher(source, kernel, (x, y, z), threads, arguments))

    def _embed(self, op: ops.Embed) -> None:
        space, matrix = self._space, self._space.matrices[op.table]
        for strips, weights in zip(matrix.piece_ranges(), matrix.pieces, strict=True):
            self._launch(
                self._sources.matrix(matrix.format), "embed", (self._shape.tokens, matrix.slabs), weights=weights,
                out=op.outs[0], indices=space.table.address + 8 * COLUMNS.index(op.index),
                index_stride=space.table_stride, scale=float(op.scale), first=STRIP * strips.start,
                rows=STRIP * len(strips),
            )  # fmt: skip

    def _on_host(self, op: ops.OnHost) -> None:
        space, out = self._space, op.outs[0]
        inputs = [(space.buffer(value), value.width) for value in op.operands]
        self.launches.append(HostCall(space.device, op.function, self._count(out), inputs, space.buffer(out)))

    def _normalize(self, x: Activations, norm: Normalization, out: Buffer) -> Buffer:
        run, vector = len(norm.weight), self._space.vector
        self._launch(
            self._rows, "normalize", (self._count(x), x.width // run), 256 if run > 256 else 32, x=x, out=out,
            width=x.width, weight=vector(norm.weight), bias=vector(norm.bias), run=run, center=norm.center,
            eps=float(norm.eps),
        )  # fmt: skip
        return out

    def _norm(self, op: ops.Norm) -> None:
        self._normalize(op.x, op.norm, self._space.buffer(op.outs[0]))

    def _operands(self, operands: tuple[Operand, ...], width: int) -> list[tuple]:
        """Each as a pointer, the stride of its rows, and the columns that one value serves."""
        space = self._space
        return [
            (space.buffer(each), padded(each.width), width // each.width)
            if isinstance(each, Activations)
            else (space.vector(each), 0, width // each.size)
            for each in operands
        ]

    def _elementwise(self, op: ops.Elementwise) -> None:
        out = op.outs[0]
        self._launch(
            self._sources.elementwise(op.expression), "elementwise", (self._count(out), -(-out.width // 256)),
            operands=filled(self._operands(op.operands, out.width), ops.MAX_OPERANDS), out=out, width=out.width,
        )  # fmt: skip

    def _slice(self, op: ops.Slice) -> None:
        columns = {"width": op.x.width, "start": op.start, "count": op.count, "period": op.period}
        self._launch(self._rows, "slice", (self._count(op.x),), x=op.x, out=op.outs[0], **columns)

    def _concatenate(self, op: ops.Concatenate) -> None:
        sizes = {"first": op.a.width // op.heads, "second": op.b.width // op.heads, "heads": op.heads}
        self._launch(self._rows, "concatenate", (self._count(op.a),), a=op.a, b=op.b, out=op.outs[0], **sizes)

    def _select(self, op: ops.Select) -> None:
        grid = (self._shape.outputs,)
        self._launch(self._rows, "select_rows", grid, x=op.x, out=op.outs[0], width=op.x.width, **self._table)

    def _linear(self, op: ops.Linear) -> None:
        tokens, norm, x = self._count(op.x), op.norm, self._space.buffer(op.x)
        if norm and (tokens > FUSED_TOKENS or norm.center or norm.bias is not None):
            x, norm = self._normalize(op.x, norm, self._space.rows("normalized", op.x.width)), None
        outs = dict(zip(op.projections, map(self._space.buffer, op.outs), strict=True))
        if tokens > FUSED_TOKENS:
            self._matmul(outs, x, op.x.width, tokens)
            return
        single = [projection for projection in outs if len(projection.layers) == 1]
        launches = [single[first : first + 3] for first in range(0, len(single), 3)]
        for together in launches + [[projection] for projection in outs if projection not in single]:
            self._matvec({projection: outs[projection] for projection in together}, x, tokens, norm)

    def _head_linear(self, op: ops.HeadLinear) -> None:
        (heads, outputs, inputs), tokens = op.weight.shape, self._count(op.x)
        x, results = self._space.rows("heads", inputs, heads), self._space.rows("results", outputs, heads)
        regroup = functools.partial(self._launch, self._rows, "regroup", (tokens, heads), 128)
        regroup(by_token=op.x, by_head=x, size=inputs, joins=False)
        self._matvec({Projection((ops.Dense(op.weight),)): results}, x, tokens, heads=heads)
        regroup(by_token=op.outs[0], by_head=results, size=outputs, joins=True)

    def _route(self, op: ops.Route) -> None:
        router, count, vector = op.router, op.scores.width, self._space.vector
        source, threads = self._sources.route(count, router.groups), min(256, -(-count // 32) * 32)
        self._launch(
            source, "route", (self._count(op.scores),), threads,
            scores=op.scores, bias=vector(op.bias), scales=vector(op.scales), chosen=op.outs[0], weights=op.outs[1],
            used=router.used, sigmoid=router.function == "sigmoid", normalize=router.normalize,
            groups_used=router.groups_used, group_top=router.group_top,
        )  # fmt: skip

    def _experts(self, op: ops.Experts) -> None:
        space, tokens, out = self._space, self._count(op.x), op.outs[0]
        hidden = space.rows("hidden", op.down.weight.columns, op.used)
        results, slots = space.rows("results", out.width, op.used), tokens * op.used
        self._matvec({op.up: hidden}, space.buffer(op.x), slots, experts=op.chosen, copies=op.used)
        self._matvec({Projection((op.down,)): results}, hidden, slots, experts=op.chosen)
        self._launch(
            self._rows, "mix_experts", (tokens,), x=results, weights=op.weights, out=out, width=out.width, used=op.used
        )

    def _attention(self, op: ops.Attention) -> None:
        space, cache, rope = self._space, op.cache, op.rope
        group, offsets = op.heads // cache.heads, 0 if op.bias is None else op.bias.shape[1]
        arguments = {
            "bias": space.vector(op.bias), "bias_reach": offsets // 2, "bias_stride": -(-offsets // STRIP) * STRIP,
            "q": op.q, "k": op.k, "v": op.v, "out": next(iter(op.outs), None), "kv_heads": cache.heads, "group": group,
            "layer": space.blocks.locate(cache), "pages_column": len(COLUMNS) + space.groups.index(cache.group),
            "window": min(cache.window or 1 << 30, 1 << 30), "causal": op.causal, "sinks": space.vector(op.sinks),
            "frequencies": rope and space.vector(rope.frequencies), "pairs": rope and len(rope.frequencies),
            "interleaved": rope and rope.interleaved, "magnitude": float(rope.magnitude if rope else 1),
            "appends": bool(op.k) and self._shape.one_each, "scale": float(op.scale), "cap": float(op.cap),
            "selected": op.q.selected, "axes": rope and space.vector(rope.axes), "lookahead": op.lookahead,
            "fixed": cache.fixed, **self._table,
        }  # fmt: skip
        self._attend(op, arguments)

    def _convolution(self, op: ops.Convolution) -> None:
        taps, channels = op.weight.shape
        self._launch(
            self._sources.recurrent(taps), "convolution", (-(-channels // 256), self._shape.tokens),
            x=op.x, out=op.outs[0],
            weight=self._space.vector(op.weight), layer=self._space.blocks.locate(op.state), channels=channels,
            **self._table,
        )  # fmt: skip

    def _linear_attention(self, op: ops.LinearAttention) -> None:
        grid = (op.heads * -(-op.value_size // STRIPE), self._shape.tokens)
        source = self._sources.recurrent(
            op.key_size, op.decays_by_key, bool(op.removal), op.delayed, op.bonus is not None
        )
        (decay, decay_stride, _), (a, b) = self._operands((op.decay,), op.heads)[0], op.removal or (None, None)
        self._launch(
            source, "linear_attention", grid, q=op.q, k=op.k, v=op.v, decay=decay, decay_stride=decay_stride,
            beta=op.beta, removal_a=a, removal_b=b, bonus=self._space.vector(op.bonus), out=op.outs[0],
            bonuses=op.outs[-1], layer=self._space.blocks.locate(op.state), heads=op.heads, key_heads=op.key_heads,
            value_size=op.value_size, tiled=op.tiled, **self._table,
        )  # fmt: skip

    def _decaying_average(self, op: ops.DecayingAverage) -> None:
        space, channels = self._space, op.k.width
        self._launch(  # it shares the source of the token shift before it
            self._sources.recurrent(2), "decaying_average", (-(-channels // 256), self._shape.tokens),
            k=op.k, v=op.v, decay=space.vector(op.decay), bonus=space.vector(op.bonus), out=op.outs[0],
            channels=channels, layer=space.blocks.locate(op.state), **self._table,
        )  # fmt: skip


def filled(operands: list[tuple], count: int) -> list[tuple]:
    return operands + [NO_OPERAND] * (count - len(operands))
