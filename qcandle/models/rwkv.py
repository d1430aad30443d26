"""What the versions of RWKV share. A layer has a time mix in the place of attention, and a channel mix after it.

Both read blends of each token's input with the one before it: the token shift.
"""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from qcandle.models import rwkv_checkpoints
from qcandle.models.architecture import LAYER_NORM_EPS, Weight, Weights
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.models.decoder import Decoder
from qcandle.models.rwkv_checkpoints import Checkpoint
from qcandle.models.transforms import Transform
from qcandle.program.functions import relu, sigmoid
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.program.ops import Dense
from qcandle.quant.tensor import Tensor

CONFIG = {"tie_word_embeddings": False}

_CONTEXT = 2**20  # the state has a fixed size, so this is only what llama.cpp writes
_GROUP_NORM_EPS = 64e-5


def token_shift(g: Graph, x: Node, share: np.ndarray) -> Node:
    """`share` of the previous token's input, and the rest of this one's."""
    return g.convolution(x, np.stack([share.ravel(), 1 - share.ravel()], 1))


def projections(block: Weights) -> list[Dense]:
    return [block.time_mix_receptance, block.time_mix_key, block.time_mix_value]


class Rwkv(Decoder):
    eps_key, layer_source, embedding_source = LAYER_NORM_EPS, "blocks.{}", "emb"
    shifts: ClassVar[str]  # a letter for each row of `time_mix_lerp_fused`, as a checkpoint names them
    shift_transform: ClassVar[Transform | None] = None
    has_heads: ClassVar[bool] = True
    gated_channel_mix: ClassVar[bool] = True

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.inner = settings.integer("feed_forward_length")
        # llama.cpp's converter keeps the residual small by halving it, and the matrices that add to it.
        self.halving_period = settings.integer("rescale_every_n_layers", 0, low=0)
        self.head_size = settings.integer("wkv.head_size", high=MOST) if self.has_heads else 1
        if self.width % self.head_size:
            raise settings.error(f"a width of {self.width} is not a whole number of heads of {self.head_size}")

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        """Configs name the sizes in many ways, or not at all, so `arrange` takes those from the shapes."""
        eps = config.number("norm_eps" if "norm_eps" in config else "layer_norm_epsilon", 1e-5, low=0, high=1)
        config.choice("hidden_act", ["sqrelu"])
        return {"context_length": _CONTEXT, "attention.head_count": 0, LAYER_NORM_EPS: eps}

    @classmethod
    def plain_name(cls, name: str) -> str:
        return rwkv_checkpoints.plain_name(name)

    @classmethod
    def recognizes(cls, tensors: dict[str, Tensor]) -> bool:
        return rwkv_checkpoints.version(tensors) == cls.name

    @classmethod
    def arrange(cls, config: ConfigReader, tensors: dict[str, Tensor]) -> dict[str, Any]:
        checkpoint = Checkpoint(config, tensors, cls.shifts)
        return checkpoint.sizes() | cls.own_sizes(checkpoint)

    @classmethod
    def own_sizes(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        return {}

    def weights(self) -> list[Weight]:
        norms = self.norm("token_embd_norm", "blocks.0.ln0"), self.norm("output_norm", "ln_out")
        return [*super().weights(), *norms]

    def layer_weights(self, layer: int) -> list[Weight]:
        width, shift = self.width, type(self).shift_transform
        gate = [
            Weight("channel_mix_lerp_r", "ffn.x_r", (width,), shift),
            Weight("channel_mix_receptance", "ffn.receptance", (width, width)),
        ]
        return [
            self.norm("attn_norm", "ln1"),
            Weight("time_mix_lerp_fused", "att.shifts", (len(self.shifts), 1, 1, width), shift, array=True),
            *map(self.square, ("receptance", "key", "value", "output")),
            *self.time_mix_weights(layer),
            *([self.norm("time_mix_ln", "att.ln_x")] if self.has_heads else []),
            self.norm("attn_norm_2", "ln2"),
            Weight("channel_mix_lerp_k", "ffn.x_k", (width,), shift),
            Weight("channel_mix_key", "ffn.key", (self.inner, width)),
            Weight("channel_mix_value", "ffn.value", (width, self.inner)),
            *(gate if self.gated_channel_mix else []),
        ]

    def norm(self, name: str, source: str) -> Weight:
        return Weight(name, source, (self.width,), bias="required")

    def square(self, name: str) -> Weight:
        return Weight(f"time_mix_{name}", f"att.{name}", (self.width, self.width))

    def vector(self, name: str, source: str | None = None) -> Weight:
        return Weight(f"time_mix_{name}", f"att.{source or name}", (self.width,))

    def low_rank(self, name: str, rank: int) -> list[Weight]:
        """Down to `rank`, and up again."""
        down, up = self.square(f"{name}1"), self.square(f"{name}2")
        return [replace(down, shape=(rank, self.width)), replace(up, shape=(self.width, rank))]

    def time_mix_weights(self, layer: int) -> list[Weight]:
        raise NotImplementedError

    def time_mix(self, g: Graph, block: Weights, x: Node, carried: dict[str, Node]) -> Node:
        """The input of its output matrix. `carried` is for what one layer leaves to later ones."""
        raise NotImplementedError

    def shifted(self, g: Graph, block: Weights, x: Node) -> list[Node]:
        return [token_shift(g, x, share) for share in block.time_mix_lerp_fused]

    def group_norm(self, g: Graph, block: Weights, x: Node) -> Node:
        normalized = g.layer_norm(x, np.ones(self.head_size, np.float32), None, _GROUP_NORM_EPS)
        return normalized * block.time_mix_ln + block.time_mix_ln_bias

    def channel_mix(self, g: Graph, block: Weights, x: Node) -> Node:
        active = relu(g.linear(token_shift(g, x, block.channel_mix_lerp_k), block.channel_mix_key))
        if not self.gated_channel_mix:
            return g.linear(active * active, block.channel_mix_value)
        gate = g.linear(token_shift(g, x, block.channel_mix_lerp_r), block.channel_mix_receptance)
        return sigmoid(gate) * g.linear(active * active, block.channel_mix_value)

    def hidden(self, g: Graph, w: Weights) -> Node:
        x = g.layer_norm(g.embed(w.token_embd.weight), w.token_embd_norm, w.token_embd_norm_bias, self.eps)
        carried: dict[str, Node] = {}
        for block in g.layers(w.blocks):
            h = g.layer_norm(x, block.attn_norm, block.attn_norm_bias, self.eps)
            x = x + g.linear(self.time_mix(g, block, h, carried), block.time_mix_output)
            x = x + self.channel_mix(g, block, g.layer_norm(x, block.attn_norm_2, block.attn_norm_2_bias, self.eps))
            if self.halving_period and (block.layer + 1) % self.halving_period == 0:
                x = x * 0.5
        return g.layer_norm(x, w.output_norm, w.output_norm_bias, self.eps)
