"""GLM-4.5, 4.6 and 4.7: partial RoPE, QK norm in the larger ones, and DeepSeek-V3's experts."""

from dataclasses import replace
from typing import Any

from qcandle.models import configs, deepseek, feed_forward, rope
from qcandle.models.architecture import Weight, Weights
from qcandle.models.attention import Attention
from qcandle.models.config_reader import ConfigReader
from qcandle.models.mtp import MtpDecoder
from qcandle.program.graph import Graph
from qcandle.program.node import Node

_CONFIG = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
_CONFIG |= {"partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "n_shared_experts": 1}
_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}


class Glm4Moe(MtpDecoder):
    name = "glm4moe"
    model_types = {"glm4_moe": _CONFIG | _ROUTER}
    defaults = {"expert_gating_func": feed_forward.SIGMOID, "expert_weights_norm": False}

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.attention = Attention(self, "halves")
        self.feed_forwards = feed_forward.by_layer(self, selection_bias="required", shared="plain")

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        return configs.swiglu_decoder(config) | deepseek.experts_from_config(config)

    def weights(self) -> list[Weight]:
        return [*super().weights(), Weight("output_norm", "norm", (self.width,)), *rope.weights(self.attention.rotary)]

    def layer_weights(self, layer: int) -> list[Weight]:
        return [
            Weight("attn_norm", "input_layernorm", (self.width,)),
            *self.attention.weights(),
            *(replace(norm, optional=True) for norm in self.attention.head_norms()),
            Weight("post_attention_norm", "post_attention_layernorm", (self.width,)),
            *self.feed_forwards[layer].weights(),
        ]

    def layer(self, g: Graph, block: Weights, x: Node) -> Node:
        x = x + self.attention(g, block, g.rms_norm(x, block.attn_norm, self.eps))
        return x + self.feed_forwards[block.layer](g, block, g.rms_norm(x, block.post_attention_norm, self.eps))
