"""The ops that a model's code calls. They compute nothing: they check shapes and record a program."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qcandle.program import ops, passes
from qcandle.program.node import Node, check_equal
from qcandle.program.ops import Activations, Dense, Normalization, Op, Projection, Rope, Router
from qcandle.program.program import ENCODED, Program
from qcandle.program.state import KVCache, RecurrentState, whole_stripes
from qcandle.quant.tensor import Tensor

T = TypeVar("T")


class Routing(NamedTuple):
    """Made by `Graph.route` alone, so that the numbers that reach a kernel are those of experts."""

    experts: int
    chosen: Node
    weights: Node


class Graph:
    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._inputs: dict[str, Activations] = {}
        self._layer = -1
        self._fill: Graph | None = None

    def record(self, kind: type[Op], widths: list[int], *fields: Any, **settings: Any) -> list[Node]:
        self._ops.append(kind(tuple(map(Activations, widths)), *fields, **settings, layer=self._layer))
        return [Node(value.width, self._store, value) for value in self._ops[-1].outs]

    def layers(self, blocks: Iterable[T]) -> Iterator[T]:
        """Yields each, and marks the ops that are recorded meanwhile as those of one layer."""
        for self._layer, block in enumerate(blocks):
            yield block
        self._layer += 1

    def finish(self, **outputs: Node) -> Program:
        values = {name: node.value for name, node in outputs.items()}
        program = passes.optimize(Program(tuple(self._ops), values, self._inputs))
        return replace(program, fill=self._fill.finish()) if self._fill else program

    def input(self, name: str, width: int) -> Node:
        """A row for each token, which the caller supplies with each step."""
        return Node(width, self._store, self._inputs.setdefault(name, Activations(width)))

    def embed(self, table: Tensor, scale: float = 1.0) -> Node:
        return self.record(ops.Embed, [table.columns], table, "token", scale)[0]

    def embed_positions(self, table: Tensor) -> Node:
        return self.record(ops.Embed, [table.columns], table, "position", 1.0)[0]

    def embed_mapped(self, table: Tensor) -> Node:
        """For a table that is too large to load: each step reads its rows from the file."""
        return self.record(ops.Lookup, [table.columns], table.gather, "token")[0]

    def of_positions(self, function: Callable[[list[int]], np.ndarray]) -> Node:
        """One value for each token, from float32 [tokens, 1]. Layers that ask for the same function share it."""
        known = (op.outs[0] for op in self._ops if isinstance(op, ops.Lookup) and op.rows == function)
        value = next(known, None) or self.record(ops.Lookup, [1], function, "position")[0].value
        return Node(1, self._store, value)

    def rms_norm(self, x: Node, weight: np.ndarray, eps: float) -> Node:
        """Normalizes each head on its own when `weight` is as long as a head."""
        return self._norm(x, Normalization(weight, eps))

    def layer_norm(self, x: Node, weight: np.ndarray, bias: np.ndarray | None, eps: float) -> Node:
        return self._norm(x, Normalization(weight, eps, bias, center=True))

    def l2_norm(self, x: Node, size: int, eps: float, scale: float = 1.0) -> Node:
        """scale * x / sqrt(sum(x ** 2) + eps), over each run of `size` values."""
        return self.rms_norm(x, np.full(size, scale * size**-0.5, np.float32), eps / size)

    def split(self, x: Node, *sizes: int) -> list[Node]:
        """Runs of columns. If the sizes add up to one head, each part has its run from every head."""
        period, starts = sum(sizes), np.cumsum([0, *sizes]).tolist()
        check_equal("the parts of a row", 0, x.width % period)
        return [
            self.record(ops.Slice, [x.width // period * size], x.value, start, size, period)[0]
            for start, size in zip(starts, sizes, strict=False)
        ]

    def concatenate(self, a: Node, b: Node, heads: int = 1) -> Node:
        """The inverse of `split`."""
        check_equal("the heads of two rows", 0, a.width % heads, b.width % heads)
        return self.record(ops.Concatenate, [a.width + b.width], a.value, b.value, heads)[0]

    def head_linear(self, x: Node, weight: Tensor) -> Node:
        """`weight` is [heads, outputs, inputs]."""
        heads, _, inputs = weight.shape
        check_equal("the heads' matrices and their input", x.width, heads * inputs)
        return self.record(ops.HeadLinear, [weight.rows], x.value, weight)[0]

    def linear(self, x: Node, layer: Dense) -> Node:
        return self.linears(x, layer)[0]

    def linears(self, x: Node, *layers: Dense) -> list[Node]:
        """Several layers that read one input, which is then quantized once."""
        _check_layers(x.width, layers)
        projections = tuple(Projection((layer,)) for layer in layers)
        return self.record(ops.Linear, [layer.weight.rows for layer in layers], x.value, projections)

    def attention(
        self,
        q: Node,
        k: Node | None,
        v: Node | None,
        cache: KVCache,
        *,
        rope: Rope | None = None,
        scale: float | None = None,
        cap: float = 0.0,
        causal: bool = True,
        sinks: np.ndarray | None = None,
        bias: np.ndarray | None = None,
        lookahead: int = 0,
    ) -> Node:
        """The first op on a cache gives k and, unless it is latent, v. `scale` defaults to key size ** -0.5."""
        filled, heads = any(cache in op.states for op in self._ops), q.width // cache.key_size
        filled &= causal or k is None  # a bidirectional op may fill a cache anew
        assert (k is None) == filled and (v is None) == (filled or cache.latent) and (causal or not cache.window)
        if cache.latent:
            check_equal("a latent cache", 1, cache.heads, cache.value_size <= cache.key_size)
        if k:
            check_equal("the keys", k.width, cache.heads * cache.key_size)
        if v:
            check_equal("the values", v.width, cache.heads * cache.value_size)
        check_equal("the attention heads", 0, q.width % (cache.heads * cache.key_size))
        check_equal("the attention sinks", heads, heads if sinks is None else len(sinks))
        if bias is not None:
            check_equal("the heads of a position bias", heads, len(bias))
            check_equal("the sides of a position bias", 1, bias.shape[1] % 2)
        rotated = 2 * len(rope.frequencies) if rope else 0
        check_equal("the rotary dimensions", cache.key_size, max(cache.key_size, rotated))
        if rope and rope.axes is not None:
            check_equal("the rotary axes", len(rope.frequencies), len(rope.axes), np.isin(rope.axes, range(3)).sum())
        inputs = (q.value, k and k.value, v and v.value)
        scale = cache.key_size**-0.5 if scale is None else scale
        settings = (cache, scale, rope, cap, causal, sinks, bias)
        return self.record(ops.Attention, [heads * cache.value_size], *inputs, *settings, lookahead=lookahead)[0]

    def cross_attention(
        self, q: Node, key: Dense, value: Dense, heads: int, scale: float | None = None, gain: float = 1.0
    ) -> Node:
        """Attends to all the encoder's output. Its products with `key` and `value`, times `gain`, are computed once."""
        fill = self._fill = self._fill or type(self)()
        fill._layer, encoded = self._layer, fill.input(ENCODED, key.weight.columns)
        check_equal("the encoder's output", encoded.width, encoded.value.width)
        k, v = (each if gain == 1 else each * gain for each in fill.linears(encoded, key, value))
        check_equal("the heads of cross-attention", 0, k.width % heads, v.width % heads)
        check_equal("the queries and keys of cross-attention", q.width, k.width)
        cache = KVCache(heads, k.width // heads, v.width // heads, fixed=True)
        fill.record(ops.Attention, [], k.value, k.value, v.value, cache, 1.0)
        scale = cache.key_size**-0.5 if scale is None else scale
        return self.record(ops.Attention, [v.width], q.value, None, None, cache, scale, causal=False)[0]

    def convolution(self, x: Node, weight: np.ndarray) -> Node:
        """Causal and depthwise. `weight` is [channels, taps]."""
        channels, taps = weight.shape
        check_equal("a convolution's channels", x.width, channels)
        check_equal("a convolution's taps", taps, min(max(taps, 2), 32))
        state = RecurrentState((taps - 1) * whole_stripes(channels))
        return self.record(ops.Convolution, [channels], x.value, np.ascontiguousarray(weight.T), state)[0]

    def linear_attention(
        self, q: Node, k: Node, v: Node, decay: Node, key_size: int, *, beta: Node | None = None, tiled: bool = False
    ) -> Node:
        """See `ops.LinearAttention`. Head counts follow from the widths."""
        heads = decay.width
        state = _matrices(q, k, v, heads, key_size)
        check_equal("the recurrent gates", heads, beta.width if beta else heads)
        inputs = (q.value, k.value, v.value, decay.value, beta and beta.value)
        return self.record(ops.LinearAttention, [v.width], *inputs, key_size, tiled, state, heads)[0]

    def gated_linear_attention(
        self,
        q: Node,
        k: Node,
        v: Node,
        decay: Node | np.ndarray,
        key_size: int,
        bonus: np.ndarray,
        *,
        removal: tuple[Node, Node] | None = None,
        delayed: bool = False,
    ) -> list[Node]:
        """`ops.LinearAttention` with a decay for each key dimension: its output, and each head's bonus."""
        heads = max(k.width // key_size, 1)
        state = _matrices(q, k, v, heads, key_size)
        inputs = (q.value, k.value, v.value, decay.value if isinstance(decay, Node) else decay)
        pair = removal and tuple(node.value for node in removal)
        check_equal("the recurrent gates", k.width, *map(ops.width_of, (inputs[3], bonus, *(pair or ()))))
        fields = (None, key_size, False, state, heads, pair, delayed, bonus.ravel())
        return self.record(ops.LinearAttention, [v.width, heads], *inputs, *fields)

    def decaying_average(self, k: Node, v: Node, decay: np.ndarray, bonus: np.ndarray) -> Node:
        check_equal("the channels of an average", k.width, v.width, len(decay), len(bonus))
        state = RecurrentState(3 * whole_stripes(k.width))
        return self.record(ops.DecayingAverage, [k.width], k.value, v.value, decay, bonus, state)[0]

    def route(
        self, scores: Node, router: Router, bias: np.ndarray | None = None, scale: np.ndarray | float = 1.0
    ) -> Routing:
        """`scale` multiplies the final weights: one number, or one for each expert."""
        experts, size = scores.width, scores.width // router.groups
        scales = np.full(experts, scale, np.float32) if np.ndim(scale) == 0 else np.asarray(scale)
        check_equal("the router's vectors", experts, len(scales), experts if bias is None else len(bias))
        check_equal("the groups of experts", experts, size * router.groups)
        check_equal("the groups used", router.groups_used, min(max(router.groups_used, 1), router.groups))
        check_equal("the experts that rank a group", router.group_top, min(max(router.group_top, 1), size))
        check_equal("the experts used", router.used, min(max(router.used, 1), size * router.groups_used))
        needed = None if (scales == 1).all() else scales
        return Routing(experts, *self.record(ops.Route, [router.used] * 2, scores.value, router, bias, needed))

    def experts(
        self, x: Node, routing: Routing, up: Iterable[Dense], activation: Callable[..., Node], down: Dense
    ) -> Node:
        """`activation` gets the products with `up`: one or two layers of [experts, hidden, width]."""
        up = tuple(up)
        _check_layers(x.width, up)
        _check_layers(up[0].weight.shape[1], [down])
        check_equal("the number of experts", routing.experts, *(layer.weight.shape[0] for layer in (*up, down)))
        check_equal("the experts' hidden size", *(layer.weight.shape[1] for layer in up))
        products = [Node(down.weight.columns, self._store, Activations(down.weight.columns)) for _ in up]
        expression, operands = activation(*products).expression()
        assert len(operands) == len(up) <= 2
        epilogue = expression.reordered([operands.index(product.value) for product in products])
        inputs = (x.value, routing.chosen.value, routing.weights.value)
        return self.record(ops.Experts, [down.weight.shape[1]], *inputs, Projection(up, epilogue), down)[0]

    def _store(self, node: Node) -> Activations:
        expression, operands = node.expression()
        assert len(operands) <= ops.MAX_OPERANDS, "take the `value` of a part of this expression first"
        return self.record(ops.Elementwise, [node.width], expression, operands)[0].value

    def _norm(self, x: Node, norm: Normalization) -> Node:
        check_equal("a norm", 0, x.width % len(norm.weight))
        check_equal("a norm's bias", len(norm.weight), len(norm.weight if norm.bias is None else norm.bias))
        return self.record(ops.Norm, [x.width], x.value, norm)[0]


def _matrices(q: Node, k: Node, v: Node, heads: int, key_size: int) -> RecurrentState:
    """The state of linear attention."""
    check_equal("the queries and keys", q.width, k.width)
    check_equal("the recurrent heads", 0, k.width % key_size, heads * key_size % k.width, v.width % heads)
    return RecurrentState(heads * key_size * whole_stripes(v.width // heads))


def _check_layers(width: int, layers: Iterable[Dense]) -> None:
    for layer in layers:
        check_equal("a matrix and its input", width, layer.weight.columns)
        vectors = (vector for vector in (layer.bias, layer.scale) if vector is not None)
        check_equal("a matrix and its bias or scale", layer.weight.rows, *(vector.size for vector in vectors))
