"""RWKV-6, Finch (Peng et al., 2024): version 5 with a token shift and a decay that depend on the input."""

from dataclasses import replace
from typing import Any

import numpy as np

from qcandle.models import rwkv
from qcandle.models.architecture import Weight, Weights
from qcandle.models.config_reader import ConfigReader
from qcandle.models.rwkv5 import Rwkv5
from qcandle.models.rwkv_checkpoints import Checkpoint, stacked_shifts
from qcandle.program.functions import exp, fma, tanh
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.quant.tensor import Tensor

_SHIFT_RANK, _DECAY_RANK = "time_mix_extra_dim", "time_decay_extra_dim"


class Rwkv6(Rwkv5):
    name = "rwkv6"
    model_types = {"rwkv6": rwkv.CONFIG}
    shifts, shift_transform = "wkvrg", None

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.shift_rank, self.decay_rank = settings.integer(_SHIFT_RANK), settings.integer(_DECAY_RANK)

    @classmethod
    def own_sizes(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        shift_rank, decay_rank = checkpoint.shape("w1")[0] // len(cls.shifts), checkpoint.shape("decay_w1")[0]
        return super().own_sizes(checkpoint) | {_SHIFT_RANK: shift_rank, _DECAY_RANK: decay_rank}

    def upgrade(self, tensors: dict[str, Tensor]) -> None:
        """llama.cpp's first files have a vector for each token shift, and keep a checkpoint's axes of length one."""
        tensors |= {name: replace(t, shape=(t.columns,)) for name, t in tensors.items() if t.shape[:-1] == (1, 1)}
        for layer in range(self.layers):
            names = [f"blk.{layer}.time_mix_lerp_{each}.weight" for each in self.shifts]
            if names[0] in tensors:
                stack = stacked_shifts(self.settings, tensors, names, self.width)
                tensors[f"blk.{layer}.time_mix_lerp_fused.weight"] = stack

    def time_mix_weights(self, layer: int) -> list[Weight]:
        count, parts = len(self.shifts), {f"shift_{each}": self.width for each in self.shifts}
        return [
            *super().time_mix_weights(layer),
            *self.low_rank("decay_w", self.decay_rank),
            self.vector("lerp_x", "x_x"),
            Weight("time_mix_w1", "att.w1", (count * self.shift_rank, self.width)),
            Weight("time_mix_w2", "att.w2", (count, self.width, self.shift_rank), parts=parts),
        ]

    def time_mix(self, g: Graph, block: Weights, x: Node, carried: dict[str, Node]) -> Node:
        change = g.convolution(x, np.tile(np.array([1, -1], np.float32), (self.width, 1)))  # to the previous input
        codes = tanh(g.linear(fma(change, block.time_mix_lerp_x, x), block.time_mix_w1))
        codes_by_shift = g.split(codes, *[self.shift_rank] * len(self.shifts))
        w, k, v, r, gate = (
            fma(change, g.linear(code, replace(getattr(block, f"shift_{each}"), bias=share.ravel())), x)
            for each, code, share in zip(self.shifts, codes_by_shift, block.time_mix_lerp_fused, strict=True)
        )
        code = tanh(g.linear(w, block.time_mix_decay_w1))
        decay = exp(-exp(g.linear(code, block.time_mix_decay_w2) + block.time_mix_decay))
        return self.attend(g, block, (r, k, v, gate), decay)
