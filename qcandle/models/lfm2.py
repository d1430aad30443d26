"""LFM2 and its mixture of experts: most layers mix neighbouring tokens by a gated short convolution, not attention."""

from typing import Any

import numpy as np

from qcandle.models import attention, configs, feed_forward, rope
from qcandle.models.architecture import RMS_EPS, Weight, Weights
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.models.decoder import Decoder
from qcandle.program.graph import Graph
from qcandle.program.node import Node

_CONFIG = {"max_position_embeddings": 128000, "num_key_value_heads": 8, "rope_theta": 1e6}
_ATTENTION = attention.Sources(output="out_proj", q_norm="q_layernorm", k_norm="k_layernorm")
_FEED_FORWARD = feed_forward.Sources("feed_forward", selection_bias="expert_bias")


class Lfm2(Decoder):
    name = "lfm2"
    model_types = {"lfm2": _CONFIG | {"block_ffn_dim_multiplier": 1.0}}

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.attention = attention.Attention(self, "halves", sources=_ATTENTION)
        self.feed_forwards = feed_forward.by_layer(self, _FEED_FORWARD, selection_bias="required")
        self.taps = settings.integer("shortconv.l_cache", low=2, high=32)

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        config.choice("conv_bias", [False])
        settings = configs.rotary_decoder(config)
        kv_heads = np.array(_attending(config), np.int32) * settings["attention.head_count_kv"]
        return settings | cls.feed_forward_settings(config) | {
            "attention.head_count_kv": kv_heads,
            RMS_EPS: config.number("norm_eps", 1e-5, low=0, high=1),
            "shortconv.l_cache": config.integer("conv_L_cache", 3),
        }  # fmt: skip

    @classmethod
    def feed_forward_settings(cls, config: ConfigReader) -> dict[str, Any]:
        """The config states the size of a network with no gate, which is adjusted as in the first Llama."""
        hidden = config.integer("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
        if config.flag("block_auto_adjust_ff_dim", True):
            hidden = 2 * hidden // 3
            if "block_ffn_dim_multiplier" in config:
                hidden = int(hidden * config.number("block_ffn_dim_multiplier"))
                hidden += -hidden % config.integer("block_multiple_of", 256)
        return {"feed_forward_length": hidden}

    def weights(self) -> list[Weight]:
        """In spite of its names, the norm follows the last layer."""
        norm = Weight("token_embd_norm", "embedding_norm", (self.width,))
        return [*super().weights(), norm, *rope.weights(self.attention.rotary)]

    def layer_weights(self, layer: int) -> list[Weight]:
        width, taps = self.width, self.taps
        parts = dict.fromkeys(("input_gate", "output_gate", "values"), width)
        convolution = [
            Weight("shortconv.in_proj", "conv.in_proj", (3 * width, width), parts=parts),
            Weight("shortconv.conv", "conv.conv", (width, taps), source_shape=(width, 1, taps), array=True),
            Weight("shortconv.out_proj", "conv.out_proj", (width, width)),
        ]
        return [
            Weight("attn_norm", "operator_norm", (width,)),
            *(self.attention.weights() + self.attention.head_norms() if self.attention.present[layer] else convolution),
            Weight("ffn_norm", "ffn_norm", (width,)),
            *self.feed_forwards[layer].weights(),
        ]

    def hidden(self, g: Graph, w: Weights) -> Node:
        x = g.embed(w.token_embd.weight)
        for block in g.layers(w.blocks):
            mixer = self.attention if self.attention.present[block.layer] else _short_convolution
            x = x + mixer(g, block, g.rms_norm(x, block.attn_norm, self.eps))
            x = x + self.feed_forwards[block.layer](g, block, g.rms_norm(x, block.ffn_norm, self.eps))
        return g.rms_norm(x, w.token_embd_norm, self.eps)


class Lfm2Moe(Lfm2):
    name = "lfm2moe"
    model_types = {"lfm2_moe": _CONFIG}
    defaults = {"expert_gating_func": feed_forward.SIGMOID}

    @classmethod
    def feed_forward_settings(cls, config: ConfigReader) -> dict[str, Any]:
        config.choice("use_expert_bias", [True])
        return {
            **configs.experts(config),
            "leading_dense_block_count": config.integer("num_dense_layers", 2, low=0),
            "expert_feed_forward_length": config.integer("moe_intermediate_size"),
            "expert_gating_func": feed_forward.SIGMOID,
            "expert_weights_norm": config.flag("norm_topk_prob", True),
            "expert_weights_scale": config.number("routed_scaling_factor", 1),
        }


def _short_convolution(g: Graph, block: Weights, x: Node) -> Node:
    input_gate, output_gate, values = g.linears(x, block.input_gate, block.output_gate, block.values)
    return g.linear(output_gate * g.convolution(input_gate * values, block.shortconv_conv), block.shortconv_out_proj)


def _attending(config: ConfigReader) -> list[bool]:
    """The first models list the numbers of their attention layers."""
    layers = configs.layer_count(config)
    if "layer_types" in config:
        return [kind != "conv" for kind in config.choices("layer_types", layers, ["conv", "full_attention"])]
    listed = config.integers("full_attn_idxs", None, high=MOST) if "full_attn_idxs" in config else range(layers)
    return [layer in listed for layer in range(layers)]
