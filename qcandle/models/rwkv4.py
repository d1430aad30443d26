"""RWKV-4 (Peng et al., 2023): each channel is a weighted mean of its values so far."""

import numpy as np

from qcandle.models import rwkv
from qcandle.models.architecture import Weight, Weights
from qcandle.models.transforms import one_minus
from qcandle.program.functions import sigmoid
from qcandle.program.graph import Graph
from qcandle.program.node import Node


class Rwkv4(rwkv.Rwkv):
    name = "rwkv4"
    model_types = {"rwkv": rwkv.CONFIG}
    shifts, shift_transform, has_heads = "rkv", one_minus, False

    def time_mix_weights(self, layer: int) -> list[Weight]:
        return [self.vector("decay"), self.vector("first", "time_first")]

    def time_mix(self, g: Graph, block: Weights, x: Node, carried: dict[str, Node]) -> Node:
        r, k, v = map(g.linear, self.shifted(g, block, x), rwkv.projections(block))
        return sigmoid(r) * g.decaying_average(k, v, np.exp(block.time_mix_decay), block.time_mix_first)
