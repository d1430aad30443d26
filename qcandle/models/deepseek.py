"""DeepSeek V2 and V3 and GLM-4.7-Flash: latent attention, and after some dense layers, routed and shared experts."""

from typing import Any

from qcandle.models import configs, feed_forward, latent_attention, rope
from qcandle.models.architecture import Weight, Weights
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.models.feed_forward import SIGMOID, SOFTMAX
from qcandle.models.mtp import MtpDecoder
from qcandle.program.graph import Graph
from qcandle.program.node import Node

_V2 = {"max_position_embeddings": 2048, "q_lora_rank": 1536, "n_shared_experts": 2, "topk_method": "greedy"}
_V3 = _V2 | {"n_shared_experts": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
_V3 |= {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
_GLM = _V3 | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8}
_GLM |= {"q_lora_rank": 768, "rms_norm_eps": 1e-5}
_GLM_VOCABULARY = 154880  # llama.cpp's converter does not store that this model's router is a sigmoid


def experts_from_config(config: ConfigReader) -> dict[str, Any]:
    config.choice("moe_layer_freq", [1])
    layers, dense = configs.layer_count(config), config.integer("first_k_dense_replace", 0, low=0, high=MOST)
    if "mlp_layer_types" in config:
        dense = config.choices("mlp_layer_types", layers, ["dense", "sparse"]).count("dense")
        config.choice("mlp_layer_types", [["dense"] * dense + ["sparse"] * (layers - dense)])
    grouped = config.choice("topk_method", ["greedy", "group_limited_greedy", "noaux_tc"]) != "greedy"
    sigmoid = config.choice("scoring_func", ["softmax", "sigmoid"]) == "sigmoid"
    return {
        **configs.experts(configs.renamed(config, num_experts="n_routed_experts")),
        "leading_dense_block_count": dense,
        "expert_feed_forward_length": config.integer("moe_intermediate_size"),
        "expert_shared_count": config.integer("n_shared_experts", 0, low=0),
        "expert_gating_func": SIGMOID if sigmoid else SOFTMAX,
        "expert_group_count": config.integer("n_group", 1) if grouped else 1,
        "expert_group_used_count": config.integer("topk_group", 1) if grouped else 1,
        "expert_weights_norm": config.flag("norm_topk_prob", False),
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
    }


class DeepSeek2(MtpDecoder):
    name = "deepseek2"
    model_types = {"deepseek_v2": _V2, "deepseek_v3": _V3, "glm4_moe_lite": _GLM}
    defaults = {"expert_weights_norm": False}

    def __init__(self, settings: ConfigReader) -> None:
        glm = settings.integer("vocab_size") == _GLM_VOCABULARY
        super().__init__(settings.with_defaults({"expert_gating_func": SIGMOID if glm else SOFTMAX}))
        self.attention = latent_attention.LatentAttention(self)
        self.feed_forwards = feed_forward.by_layer(self, selection_bias="optional", shared="plain")

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        sizes = configs.swiglu_decoder(config.with_defaults({"head_dim": config.integer("qk_rope_head_dim")}))
        return sizes | latent_attention.from_config(config) | experts_from_config(config)

    def weights(self) -> list[Weight]:
        return [*super().weights(), Weight("output_norm", "norm", (self.width,)), *rope.weights(self.attention.rotary)]

    def layer_weights(self, layer: int) -> list[Weight]:
        return [
            Weight("attn_norm", "input_layernorm", (self.width,)),
            *self.attention.weights(),
            Weight("ffn_norm", "post_attention_layernorm", (self.width,)),
            *self.feed_forwards[layer].weights(),
        ]

    def layer(self, g: Graph, block: Weights, x: Node) -> Node:
        x = x + self.attention(g, block, g.rms_norm(x, block.attn_norm, self.eps))
        return x + self.feed_forwards[block.layer](g, block, g.rms_norm(x, block.ffn_norm, self.eps))
