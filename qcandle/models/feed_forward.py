"""Feed-forward networks, dense or as a mixture of experts: their settings, their weights and their ops."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from qcandle.models.architecture import Architecture, Bias, Weight, Weights
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.program.functions import sigmoid, silu
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.program.ops import Dense, Router

Activation = Callable[..., Node]
"""From the products with the gate matrix, if there is one, and the up matrix, to the input of the down matrix."""

Shared = Literal["plain", "gated"] | None
"""An expert that every token passes through. A sigmoid of its input scales a gated one."""

SOFTMAX, SIGMOID, SOFTMAX_OF_CHOSEN = 1, 2, 3
"""The values of `expert_gating_func`."""


def swiglu(gate: Node, up: Node) -> Node:
    return silu(gate) * up


@dataclass(frozen=True)
class Sources:
    """What a checkpoint calls the parts. `|` separates alternatives, and an empty name is left out of the path."""

    module: str = "mlp|block_sparse_moe"  # holds all the others
    gate: str = "gate_proj|w1"  # these three are also in each expert, and in the shared one
    up: str = "up_proj|w3"
    down: str = "down_proj|w2"
    experts: str = "experts.*"
    router: str = "gate"
    selection_bias: str = "gate.e_score_correction_bias"
    shared: str = "shared_expert|shared_experts"
    shared_gate: str = "shared_expert_gate"

    def path(self, *names: str) -> str:
        paths = itertools.product(*(name.split("|") for name in (self.module, *names) if name))
        return "|".join(map(".".join, paths))


class FeedForward:
    """Unless it is `gated`, it has no gate matrix. `suffix` ends the matrices' names in GGUF."""

    def __init__(
        self, model: Architecture, activation: Activation = swiglu, *, gated: bool = True, sources: Sources = Sources(),
        hidden: int | None = None, suffix: str = "",
    ) -> None:  # fmt: skip
        self._width, self.activation, self._sources, self._suffix = model.width, activation, sources, suffix
        self.hidden, self._inward = hidden or model.settings.integer("feed_forward_length"), ("gate", "up")[not gated :]

    def weights(self, bias: Bias = "optional", within: str = "", stack: tuple[int, ...] = ()) -> list[Weight]:
        """`within` is its place in the checkpoint's module, and `stack` the axes before each matrix's own."""
        shapes = dict.fromkeys(self._inward, (self.hidden, self._width)) | {"down": (self._width, self.hidden)}
        paths = {part: self._sources.path(within, getattr(self._sources, part)) for part in shapes}
        return [Weight(f"ffn_{part}{self._suffix}", paths[part], stack + shapes[part], bias=bias) for part in shapes]

    def matrices(self, block: Weights) -> list[Dense]:
        """The down matrix is last."""
        return [getattr(block, f"ffn_{part}{self._suffix}") for part in (*self._inward, "down")]

    def __call__(self, g: Graph, block: Weights, x: Node) -> Node:
        *inward, down = self.matrices(block)
        return g.linear(self.activation(*g.linears(x, *inward)), down)


class Experts:
    """`bias` is that of the router and the routed experts. `selection_bias` is added to the weights only to choose.

    There is a `shared` expert only if the settings also give it a size.
    """

    def __init__(
        self, model: Architecture, activation: Activation = swiglu, *, gated: bool = True, sources: Sources = Sources(),
        bias: Bias = None, selection_bias: Bias = None, shared: Shared = None,
    ) -> None:  # fmt: skip
        settings, self._width, self._sources = model.settings, model.width, sources
        self._bias, self._selection_bias, self._shared_gate = bias, selection_bias, shared == "gated"
        self.count, key = settings.integer("expert_count", high=MOST), "expert_feed_forward_length"
        self.hidden = settings.integer(key if key in settings else "feed_forward_length")
        self.router, self.scale = _router(settings, self.count), settings.positive("expert_weights_scale") or 1.0
        size = self.hidden * settings.integer("expert_shared_count", 0, low=0, high=MOST)
        size = settings.integer("expert_shared_feed_forward_length", size, low=int(self._shared_gate)) if shared else 0

        def network(hidden: int, suffix: str) -> FeedForward:
            return FeedForward(model, activation, gated=gated, sources=sources, hidden=hidden, suffix=suffix)

        self.routed, self.shared = network(self.hidden, "_exps"), network(size, "_shexp") if size else None

    def weights(self) -> list[Weight]:
        sources, optional = self._sources, self._selection_bias == "optional"
        rows = [Weight("ffn_gate_inp", sources.path(sources.router), (self.count, self._width), bias=self._bias)]
        if self._selection_bias:
            source = sources.path(sources.selection_bias)
            rows.append(Weight("exp_probs_b.bias", source, (self.count,), optional=optional, exact=True))
        rows += self.routed.weights(self._bias, sources.experts, (self.count,))
        if self._shared_gate:
            rows.append(Weight("ffn_gate_inp_shexp", sources.path(sources.shared_gate), (1, self._width)))
        return rows + (self.shared.weights(None, sources.shared) if self.shared else [])

    def __call__(self, g: Graph, block: Weights, x: Node) -> Node:
        if not self.shared:
            return self.mix(g, block, x, g.linear(x, block.ffn_gate_inp))
        *inward, down = self.shared.matrices(block)
        gates = [block.ffn_gate_inp_shexp] if self._shared_gate else []
        scores, *products = g.linears(x, block.ffn_gate_inp, *inward, *gates)  # one op, so one wait for the threads
        routed, gate = self.mix(g, block, x, scores), products[len(inward) :]
        shared = g.linear(self.shared.activation(*products[: len(inward)]), down)
        return routed + (shared * sigmoid(*gate) if gate else shared)

    def mix(self, g: Graph, block: Weights, x: Node, scores: Node, scales: np.ndarray | float = 1.0) -> Node:
        """The routed experts alone, given the router's scores and any scales of their outputs."""
        bias = block.exp_probs_b_bias if self._selection_bias else None
        routing = g.route(scores, self.router, bias, self.scale * scales)
        *inward, down = self.routed.matrices(block)
        return g.experts(x, routing, inward, self.routed.activation, down)


def _router(settings: ConfigReader, experts: int) -> Router:
    """DeepSeek-V2 (softmax) ranks a group of experts by its best one, and V3 (sigmoid) by the sum of its best two."""
    function = settings.choice("expert_gating_func", [SOFTMAX, SIGMOID, SOFTMAX_OF_CHOSEN, 0])
    groups = settings.integer("expert_group_count", 1, low=0, high=experts) or 1
    return Router(
        settings.integer("expert_used_count", high=experts),
        "sigmoid" if function == SIGMOID else "softmax",
        settings.flag("expert_weights_norm", True) or function == SOFTMAX_OF_CHOSEN,
        groups,
        settings.integer("expert_group_used_count", high=groups) if groups > 1 else 1,
        min(2, experts // groups) if function == SIGMOID else 1,
    )


def dense_or_experts(model: Architecture, sources: Sources = Sources(), **options: Any) -> FeedForward | Experts:
    """`options` are those of `Experts`."""
    if model.settings.integer("expert_count", 0, low=0, high=MOST):
        return Experts(model, sources=sources, **options)
    return FeedForward(model, sources=sources)


def by_layer(model: Architecture, sources: Sources = Sources(), **options: Any) -> list[FeedForward | Experts]:
    """The same for each layer, of which the first `leading_dense_block_count` are dense in any case."""
    dense = model.settings.integer("leading_dense_block_count", 0, low=0, high=MOST)
    later = dense_or_experts(model, sources, **options)
    return [FeedForward(model, sources=sources) if layer < dense else later for layer in range(model.stored_layers)]
