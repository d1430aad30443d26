"""Turns each op into native steps."""

import functools
from typing import Any

import numpy as np

from qcandle.kernels.cpu import attention, elementwise, experts, kv_cache, linear, mapped, product, recurrent, rows
from qcandle.kernels.cpu.encoding import Encoding, encoding_for
from qcandle.kernels.cpu.plan import Plan
from qcandle.kernels.cpu.tables import SPARE_PARTIALS, Angles, AttentionTables, RecurrentTables
from qcandle.kernels.layout import SLAB, STRIP
from qcandle.program import ops
from qcandle.program.ops import Normalization, Projection
from qcandle.quant.tensor import Tensor

Encoded = dict[Encoding, tuple[np.ndarray, int]]
"""A product's input in each encoding: its memory, and the bytes from one slab to the next."""


@functools.singledispatch
def lower(op: ops.Op, plan: Plan) -> None:
    raise NotImplementedError(f"The CPU backend has no kernel for {type(op).__name__}.")


@lower.register
def _embed(op: ops.Embed, plan: Plan) -> None:
    table = plan.matrices[op.table]
    plan.row_step(
        "embed", rows.embed(plan.isa, table.held, op.table.columns), plan.per_row(op.outs[0]), table=table.data,
        panel_bytes=table.panel_bytes, rows=plan.indices[op.index], out=op.outs[0], scale=float(op.scale),
    )  # fmt: skip


@lower.register
def _lookup(op: ops.Lookup, plan: Plan) -> None:
    """The backend copies its rows in."""


def _norm_arguments(plan: Plan, norm: Normalization | None) -> dict[str, Any]:
    if norm is None:
        return {"weight": None, "bias": None, "eps": 0.0}
    size = len(norm.weight)
    return {"weight": plan.vectors(norm.weight, size), "bias": plan.vectors(norm.bias, size), "eps": float(norm.eps)}


@lower.register
def _norm(op: ops.Norm, plan: Plan) -> None:
    kernel = rows.normalize(plan.isa, op.x.width, len(op.norm.weight), op.norm.center)
    plan.row_step("norm", kernel, plan.per_row(op.x), x=op.x, out=op.outs[0], **_norm_arguments(plan, op.norm))


@lower.register
def _elementwise(op: ops.Elementwise, plan: Plan) -> None:
    out = op.outs[0]
    repeats = tuple(out.width // ops.width_of(operand) for operand in op.operands)
    kernel = elementwise.elementwise(plan.isa, op.expression, out.width, repeats)
    plan.row_step("elementwise", kernel, plan.per_row(out), operands=plan.operands(op.operands), out=out)


@lower.register
def _slice(op: ops.Slice, plan: Plan) -> None:
    kernel = rows.slice_columns(plan.isa, op.x.width, op.count, op.period)
    plan.row_step("slice", kernel, plan.per_row(op.x), x=plan.buffer(op.x)[:, op.start :], out=op.outs[0])


@lower.register
def _concatenate(op: ops.Concatenate, plan: Plan) -> None:
    kernel = rows.concatenate(plan.isa, (op.a.width // op.heads, op.b.width // op.heads), op.heads)
    plan.row_step("slice", kernel, plan.per_row(op.a), a=op.a, b=op.b, out=op.outs[0])


@lower.register
def _select(op: ops.Select, plan: Plan) -> None:
    kernel = rows.select(plan.isa, op.x.width)
    kept = plan.indices["main" if op.x.selected else "output"]
    plan.step("select", kernel, plan.per_row(op.outs[0]), x=op.x, rows=kept, out=op.outs[0])


def _encode(
    plan: Plan, x: np.ndarray, tensors: list[Tensor], count: int,
    order: np.ndarray | None = None, copies: int = 1, norm: Normalization | None = None,
) -> Encoded:  # fmt: skip
    """Encodes `copies` inputs per token, once for each encoding that the tensors want."""
    width, capacity = tensors[0].columns, plan.max_tokens * copies + product.TOKEN_PADDING + 1
    step = plan.row_step if order is None else plan.step
    if order is None:
        order = plan.memory("in order", 8 * capacity).view(np.int64)
        order[:] = np.arange(capacity)
    encoded: Encoded = {}
    for encoding in dict.fromkeys(encoding_for(plan.matrices[tensor].held, plan.isa) for tensor in tensors):
        slab_bytes = capacity * encoding.record
        out = plan.memory(encoding, -(-width // SLAB) * slab_bytes)
        step(
            "norm and quantize", rows.encode(plan.isa, encoding, width, norm and norm.center), count, 1, not encoded,
            x=x, rows=order, out=out, slab_bytes=slab_bytes, **_norm_arguments(plan, norm),
        )  # fmt: skip
        encoded[encoding] = out, slab_bytes
    return encoded


def _project(
    plan: Plan, projection: Projection, encoded: Encoded, out: np.ndarray, groups: np.ndarray, count: int,
    waits: bool = True, parts: int = 1,
) -> None:  # fmt: skip
    factors = []
    for layer in projection.layers:
        matrix = plan.matrices[layer.weight]
        encoding, bias = encoding_for(matrix.held, plan.isa), plan.vectors(layer.bias, matrix.rows)
        inputs, slab_bytes = encoded[encoding]
        factors += [matrix.data.ctypes.data, matrix.panel_bytes, matrix.blocks, matrix.strip_bytes]
        factors += [inputs.ctypes.data, encoding.record, slab_bytes]
        factors += [bias.ctypes.data, bias.strides[0] if len(bias) > 1 else 0]
        scale = plan.vectors(layer.scale, matrix.rows)
        factors += [0 if layer.scale is None else scale.ctypes.data, scale.strides[0]]
        factors += [product.strip_product(plan.isa, matrix.held, regime).address for regime in product.REGIMES]
        factors += [product.most_few(plan.isa, matrix.held)]
    plan.step(
        f"matmul {matrix.name}", linear.linear(plan.isa, len(projection.layers), projection.epilogue), count,
        matrix.strips, waits, factors=plan.integers(factors), strips=matrix.strips, groups=groups, parts=parts, out=out,
        stride=out.strides[0], operands=plan.operands(projection.operands),
    )  # fmt: skip
    if matrix.experts == 1:
        matrices = [plan.matrices[layer.weight] for layer in projection.layers]
        panels = range(STRIP // plan.isa.lanes)
        plan.steps[-1].streams = [
            (m.data.ctypes.data + p * m.panel_bytes, m.strip_bytes) for m in matrices for p in panels
        ]


@lower.register
def _linear(op: ops.Linear, plan: Plan) -> None:
    encoded = _encode(plan, plan.buffer(op.x), list(op.matrices), plan.per_row(op.x), norm=op.norm)
    which, strips = int(op.x.selected), sum(plan.matrices[each.layers[0].weight].strips for each in op.projections)
    parts = linear.parts_for(plan.threads, strips)
    count = plan.count(
        ("parts", which, parts),
        lambda *sizes: sizes[which] and -(-sizes[which] // linear.part_length(sizes[which], parts)),
    )
    for out, projection in zip(op.outs, op.projections, strict=True):
        _project(plan, projection, encoded, plan.buffer(out), plan.extents[which], count, out is op.outs[0], parts)


@lower.register
def _head_linear(op: ops.HeadLinear, plan: Plan) -> None:
    """Each head runs as an expert that every token chose."""
    (heads, outputs, inputs), batch = op.weight.shape, plan.extents[int(op.x.selected)]
    groups, per_head = plan.memory("groups", 24 * heads), plan.per_row(op.x, heads, heads)
    x, results = (
        plan.rows(name, plan.max_tokens * heads, size) for name, size in (("heads", inputs), ("results", outputs))
    )
    plan.step("slice", rows.group_by_head(plan.isa, heads, inputs), per_head, batch=batch, x=op.x, groups=groups, out=x)
    encoded = _encode(plan, x, [op.weight], plan.per_row(op.x, heads), copies=heads)
    _project(plan, Projection((ops.Dense(op.weight),)), encoded, results, groups, per_head)
    kernel = rows.join_heads(plan.isa, heads, outputs)
    plan.step("slice", kernel, plan.per_row(op.x), batch=batch, x=results, out=op.outs[0])


@lower.register
def _route(op: ops.Route, plan: Plan) -> None:
    count = op.scores.width
    plan.reserve_scratch(experts.route_scratch_size(count))
    plan.row_step(
        "route", experts.route(plan.isa, count, op.router, op.bias is not None, op.scales is not None),
        plan.per_row(op.scores), scores=op.scores, bias=plan.vectors(op.bias, count),
        scales=plan.vectors(op.scales, count), chosen=op.outs[0], weights=op.outs[1],
    )  # fmt: skip


@lower.register
def _experts(op: ops.Experts, plan: Plan) -> None:
    slots, width = plan.max_tokens * op.used, op.outs[0].width
    tokens, order = (plan.memory(name, 8 * slots) for name in ("tokens", "order"))
    groups = plan.memory("groups", 24 * op.experts)
    hidden, results = plan.rows("hidden", slots, op.down.weight.columns), plan.rows("results", slots, width)
    per_slot, per_group = plan.per_row(op.x, op.used), plan.per_row(op.x, op.used, op.experts)
    plan.reserve_scratch(8 * op.experts)
    plan.step(
        "route", experts.group_by_expert(plan.isa, op.experts, op.used), plan.per_row(op.x, at_most=1),
        batch=plan.extents[int(op.x.selected)], chosen=op.chosen, groups=groups, tokens=tokens, rows=order,
    )  # fmt: skip
    mapped.read_ahead(plan, op, groups)
    encoded = _encode(plan, plan.buffer(op.x), [layer.weight for layer in op.up.layers], per_slot, tokens, op.used)
    _project(plan, op.up, encoded, hidden, groups, per_group)
    encoded = _encode(plan, hidden, [op.down.weight], per_slot, copies=op.used)
    _project(plan, Projection((op.down,)), encoded, results, groups, per_group)
    kernel = experts.mix_experts(plan.isa, width, op.used)
    plan.row_step("route", kernel, plan.per_row(op.x), x=results, rows=order, weights=op.weights, out=op.outs[0])


@lower.register
def _attention(op: ops.Attention, plan: Plan) -> None:
    cache, isa, selected = op.cache, plan.isa, op.q.selected
    keys, values = (kv_cache.Part(size, plan.layout.storage(cache)) for size in (cache.key_size, cache.value_size))
    heads = kv_cache.Heads(keys, values, cache.heads, op.heads // cache.heads, cache.latent)
    tables, _ = plan.tables(AttentionTables, cache.group, op.causal, selected, heads.kv, heads.group, op.lookahead > 0)
    pairs, angles = len(op.rope.frequencies) if op.rope else 0, None
    if op.rope:
        key = op.rope, selected
        angles = plan.angles.setdefault(key, plan.angles.get(key) or Angles(plan.max_tokens, *key)).rows
    bias = None if op.bias is None else np.pad(op.bias, ((0, 0), (attention.BIAS_MARGIN,) * 2), "edge")
    biases, sinks = plan.vectors(bias, length := 1 if bias is None else bias.shape[1]), op.sinks is not None
    rotation = kv_cache.Rotation(pairs, bool(op.rope and op.rope.interleaved))
    features = attention.Features(rotation, bool(op.k), bool(op.cap), bias is not None, sinks)
    kernel = attention.attend(isa, heads, features)
    partials = plan.memory("partials", SPARE_PARTIALS * op.heads * attention.partial_size(heads))
    common = {"partials": partials, "sinks": plan.vectors(op.sinks, op.heads), "out": (*op.outs, None)[0]}
    plan.reserve_scratch(attention.scratch_size(heads))
    for label, table in [("rope and cache", tables.stores)] * bool(op.k) + [("attention", tables.items)] * len(op.outs):
        plan.step(
            label, kernel, plan.rows_of(table), heads.kv, items=table.rows, item_count=table.count, q=op.q, keys=op.k,
            values=op.v, angles=angles, layer=plan.layout.offsets[cache], scale=float(op.scale), window=tables.reach,
            cap=float(op.cap), bias=biases, bias_stride=biases.strides[0], bias_center=length // 2, **common,
        )  # fmt: skip
    if op.outs:
        kernel = attention.finish(isa, heads, sinks)
        plan.step("attention", kernel, plan.rows_of(tables.merges), op.heads, merges=tables.merges.rows, **common)


def _scan(plan: Plan, op: ops.Op, label: str, kernel: Any, tasks: int, **arguments: Any) -> None:
    """`tasks` for each span, each of which takes its tokens in order."""
    tables, spans = plan.tables(RecurrentTables)
    layer = plan.layout.offsets[op.states[0]]
    plan.step(
        label, kernel, spans, tasks, spans=tables.spans, states=tables.states, layer=layer, out=op.outs[0], **arguments
    )


@lower.register
def _convolution(op: ops.Convolution, plan: Plan) -> None:
    taps, channels = op.weight.shape
    weight = plan.vectors(op.weight, channels)
    kernel, tasks = recurrent.convolution(plan.isa, channels, taps), -(-channels // recurrent.TASK_CHANNELS)
    _scan(plan, op, "convolution", kernel, tasks, x=op.x, weight=weight, weight_stride=weight.strides[0])


@lower.register
def _linear_attention(op: ops.LinearAttention, plan: Plan) -> None:
    heads = recurrent.Heads(op.heads, op.key_heads, op.key_size, op.value_size, op.tiled)
    rule = recurrent.Rule(bool(op.beta), op.decays_by_key, bool(op.removal), op.delayed, op.bonus is not None)
    (decay, decay_stride), (a, b) = plan.operands((op.decay,))[0].tolist(), op.removal or (None, None)
    _scan(
        plan, op, "linear attention", recurrent.linear_attention(plan.isa, heads, rule), heads.count * heads.stripes,
        q=op.q, keys=op.k, values=op.v, decay=decay, decay_stride=decay_stride, beta=op.beta, a=a, b=b,
        bonus=plan.vectors(op.bonus, op.k.width), bonuses=op.outs[-1],
    )  # fmt: skip


@lower.register
def _decaying_average(op: ops.DecayingAverage, plan: Plan) -> None:
    channels = op.k.width
    _scan(
        plan, op, "decaying average", recurrent.decaying_average(plan.isa, channels),
        -(-channels // recurrent.TASK_CHANNELS), keys=op.k, values=op.v, decay=plan.vectors(op.decay, channels),
        bonus=plan.vectors(op.bonus, channels),
    )  # fmt: skip
