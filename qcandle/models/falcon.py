"""Falcon runs attention and the feed-forward network side by side: from one norm in 7B, and from two in 40B."""

from typing import Any

from qcandle.models import configs, rope, transforms
from qcandle.models.architecture import LAYER_NORM_EPS, Weight, Weights
from qcandle.models.attention import Attention
from qcandle.models.config_reader import ConfigReader
from qcandle.models.decoder import Decoder
from qcandle.program.functions import gelu_tanh
from qcandle.program.graph import Graph
from qcandle.program.node import Node

_CONFIG = {"max_position_embeddings": 2048}


class Falcon(Decoder):
    name = "falcon"
    model_types = {
        "falcon": _CONFIG,
        "RefinedWebModel": _CONFIG,
        "RefinedWeb": _CONFIG | {"new_decoder_architecture": True},
    }
    eps_key, layer_source, embedding_source = LAYER_NORM_EPS, "h.{}", "word_embeddings"

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.attention, self.inner = Attention(self, "halves"), settings.integer("feed_forward_length")

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        config = configs.renamed(
            config,
            num_hidden_layers="n_layer",
            num_attention_heads="n_head",
            num_kv_heads="n_head_kv",
            intermediate_size="ffn_hidden_size",
        )
        config.choice("alibi", [False])
        config.choice("parallel_attn", [True])
        config.choice("activation", configs.GELU)
        settings = configs.sizes(config)
        grouped = config.flag("new_decoder_architecture", False) or not config.flag("multi_query", True)
        kv_heads = config.integer("num_kv_heads", settings["attention.head_count"]) if grouped else 1
        return {
            **settings,
            **rope.from_config(config, settings["attention.key_length"]),
            "attention.head_count_kv": kv_heads,
            LAYER_NORM_EPS: config.number("layer_norm_epsilon", 1e-5, low=0, high=1),
        }

    def weights(self) -> list[Weight]:
        norm = Weight("output_norm", "ln_f", (self.width,), bias="required")
        return [*super().weights(), norm, *rope.weights(self.attention.rotary)]

    def layer_weights(self, layer: int) -> list[Weight]:
        attention = self.attention
        order = transforms.ungroup(attention.heads, attention.kv_heads, attention.head_size)
        return [
            Weight("attn_norm", "input_layernorm|ln_mlp", (self.width,), bias="required"),
            Weight("attn_norm_2", "ln_attn", (self.width,), bias="required", optional=True),
            attention.fused_qkv("self_attention.query_key_value", order, bias="optional"),
            Weight("attn_output", "self_attention.dense", (self.width, attention.q_width), bias="optional"),
            Weight("ffn_up", "mlp.dense_h_to_4h", (self.inner, self.width), bias="optional"),
            Weight("ffn_down", "mlp.dense_4h_to_h", (self.width, self.inner), bias="optional"),
        ]

    def hidden(self, g: Graph, w: Weights) -> Node:
        x = g.embed(w.token_embd.weight)
        for block in g.layers(w.blocks):
            h = attended = g.layer_norm(x, block.attn_norm, block.attn_norm_bias, self.eps)
            if block.attn_norm_2 is not None:
                attended = g.layer_norm(x, block.attn_norm_2, block.attn_norm_2_bias, self.eps)
            x = x + self.attention(g, block, attended)
            x = x + g.linear(gelu_tanh(g.linear(h, block.ffn_up)), block.ffn_down)
        return g.layer_norm(x, w.output_norm, w.output_norm_bias, self.eps)
