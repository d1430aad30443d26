"""Gated feed-forward networks, dense or as a mixture of experts: their settings, their weights and their ops."""

from collections.abc import Callable

from qcandle.models.architecture import Architecture, Weight, Weights
from qcandle.models.config_reader import MOST
from qcandle.program.functions import silu
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.program.ops import Router

Gating = Callable[[Node, Node], Node]
"""From the products with the gate and up matrices to the input of the down matrix."""


def swiglu(gate: Node, up: Node) -> Node:
    return silu(gate) * up


class FeedForward:
    def __init__(self, model: Architecture, gating: Gating = swiglu) -> None:
        self._width, self._gating, self.hidden = model.width, gating, model.settings.integer("feed_forward_length")

    def weights(self) -> list[Weight]:
        return [
            Weight("ffn_gate", "mlp.gate_proj", (self.hidden, self._width), bias="optional"),
            Weight("ffn_up", "mlp.up_proj", (self.hidden, self._width), bias="optional"),
            Weight("ffn_down", "mlp.down_proj", (self._width, self.hidden), bias="optional"),
        ]

    def __call__(self, g: Graph, block: Weights, x: Node) -> Node:
        return g.linear(self._gating(*g.linears(x, block.ffn_gate, block.ffn_up)), block.ffn_down)


class Experts:
    def __init__(self, model: Architecture, gating: Gating = swiglu) -> None:
        settings, self._width, self._gating = model.settings, model.width, gating
        self.count, key = settings.integer("expert_count", high=MOST), "expert_feed_forward_length"
        self.hidden = settings.integer(key if key in settings else "feed_forward_length")
        used = settings.integer("expert_used_count", high=self.count)
        self.router = Router(used, normalize=settings.flag("expert_weights_norm", True))

    def weights(self) -> list[Weight]:
        inward, outward = (self.count, self.hidden, self._width), (self.count, self._width, self.hidden)
        return [
            Weight("ffn_gate_inp", "mlp.gate|block_sparse_moe.gate", (self.count, self._width)),
            Weight("ffn_gate_exps", "mlp.experts.*.gate_proj|block_sparse_moe.experts.*.w1", inward),
            Weight("ffn_up_exps", "mlp.experts.*.up_proj|block_sparse_moe.experts.*.w3", inward),
            Weight("ffn_down_exps", "mlp.experts.*.down_proj|block_sparse_moe.experts.*.w2", outward),
        ]

    def __call__(self, g: Graph, block: Weights, x: Node) -> Node:
        routing = g.route(g.linear(x, block.ffn_gate_inp), self.router)
        return g.experts(x, routing, (block.ffn_gate_exps, block.ffn_up_exps), self._gating, block.ffn_down_exps)


def dense_or_experts(model: Architecture) -> FeedForward | Experts:
    return Experts(model) if model.settings.integer("expert_count", 0, low=0, high=MOST) else FeedForward(model)
