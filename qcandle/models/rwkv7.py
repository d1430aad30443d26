"""RWKV-7, Goose (Peng et al., 2025): a delta rule that removes one key from the state as it adds another."""

import math
from typing import Any

from qcandle.models import rwkv
from qcandle.models.architecture import Weight, Weights
from qcandle.models.config_reader import ConfigReader
from qcandle.models.rwkv_checkpoints import Checkpoint, flattened
from qcandle.program.functions import exp, sigmoid, tanh
from qcandle.program.graph import Graph
from qcandle.program.node import Node

_RANKS = {  # of the decay, the in-context learning rate, the share of the first layer's values, and the gate
    "w": "attention.decay_lora_rank",
    "a": "attention.iclr_lora_rank",
    "v": "attention.value_residual_mix_lora_rank",
    "g": "attention.gate_lora_rank",
}


class Rwkv7(rwkv.Rwkv):
    name = "rwkv7"
    model_types = {"rwkv7": rwkv.CONFIG}
    shifts, gated_channel_mix = "rwkvag", False

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.ranks = {name: settings.integer(key) for name, key in _RANKS.items()}

    @classmethod
    def own_sizes(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """The first layer has no use for v0 to v2, but llama.cpp wants them, in the shapes of a0 to a2."""
        tensors, head_size = checkpoint.tensors, checkpoint.shape("r_k")[1]
        for name, tensor in list(tensors.items()):
            if name.startswith("blocks.0.att.a"):
                tensors[name.replace("att.a", "att.v")] = tensor
            elif name.endswith(".r_k.weight"):
                tensors[name] = flattened(tensor)
        return {"wkv.head_size": head_size} | {key: checkpoint.shape(f"{name}1")[0] for name, key in _RANKS.items()}

    def time_mix_weights(self, layer: int) -> list[Weight]:
        ranks = self.ranks if layer else self.ranks | {"v": self.ranks["a"]}
        return [
            *(row for name, rank in ranks.items() for row in self.low_rank(name, rank)),
            *map(self.vector, ("w0", "a0", "v0", "k_k", "k_a", "r_k")),
        ]

    def time_mix(self, g: Graph, block: Weights, x: Node, carried: dict[str, Node]) -> Node:
        x_r, x_w, x_k, x_v, x_a, x_g = self.shifted(g, block, x)
        r, k, v = map(g.linear, (x_r, x_k, x_v), rwkv.projections(block))
        if carried.setdefault("first values", v) is not v:
            share = sigmoid(g.linear(g.linear(x_v, block.time_mix_v1), block.time_mix_v2) + block.time_mix_v0)
            v = v + (carried["first values"] - v) * share
        speed = sigmoid(g.linear(tanh(g.linear(x_w, block.time_mix_w1)), block.time_mix_w2) + block.time_mix_w0)
        rate = sigmoid(g.linear(g.linear(x_a, block.time_mix_a1), block.time_mix_a2) + block.time_mix_a0)
        gate = g.linear(sigmoid(g.linear(x_g, block.time_mix_g1)), block.time_mix_g2)
        removed = g.l2_norm(k * block.time_mix_k_k, self.head_size, 1e-24)
        added, decay = k * ((rate - 1.0) * block.time_mix_k_a + 1.0), exp(speed * -math.exp(-0.5))
        mixed, bonus = g.gated_linear_attention(
            r, added, v, decay, self.head_size, block.time_mix_r_k, removal=(removed, removed * rate)
        )
        return (self.group_norm(g, block, mixed) + bonus * v) * gate
