"""RWKV-5.2, Eagle (Peng et al., 2024): each head keeps a matrix."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from qcandle.models import rwkv
from qcandle.models.architecture import Weight, Weights
from qcandle.models.rwkv_checkpoints import Checkpoint
from qcandle.models.transforms import Transform, one_minus
from qcandle.program.functions import silu
from qcandle.program.graph import Graph
from qcandle.program.node import Node


class Rwkv5(rwkv.Rwkv):
    name = "rwkv5"
    model_types = {"rwkv5": rwkv.CONFIG}
    shifts = "rkvg"
    shift_transform: ClassVar[Transform | None] = one_minus

    @classmethod
    def own_sizes(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        return {"wkv.head_size": checkpoint.shape("time_faaaa")[1]}

    def time_mix_weights(self, layer: int) -> list[Weight]:
        bonus = Weight("time_mix_first", "att.time_faaaa", (self.width // self.head_size, self.head_size), array=True)
        return [self.square("gate"), self.vector("decay"), bonus]

    def time_mix(self, g: Graph, block: Weights, x: Node, carried: dict[str, Node]) -> Node:
        return self.attend(g, block, self.shifted(g, block, x), np.exp(-np.exp(block.time_mix_decay)))

    def attend(self, g: Graph, block: Weights, inputs: Iterable[Node], decay: Node | np.ndarray) -> Node:
        """`inputs` are those of the receptance, key, value and gate."""
        r, k, v, gate = map(g.linear, inputs, (*rwkv.projections(block), block.time_mix_gate))
        earlier, bonus = g.gated_linear_attention(r, k, v, decay, self.head_size, block.time_mix_first, delayed=True)
        return self.group_norm(g, block, earlier + bonus * v) * silu(gate)
