"""GPT-2: learned positions, LayerNorm and biases everywhere."""

from dataclasses import replace
from typing import Any

from qcandle.models import configs
from qcandle.models.architecture import LAYER_NORM_EPS, Weight, Weights
from qcandle.models.attention import Attention
from qcandle.models.config_reader import ConfigReader
from qcandle.models.decoder import Decoder
from qcandle.models.transforms import transpose
from qcandle.program.functions import gelu_tanh
from qcandle.program.graph import Graph
from qcandle.program.node import Node


def _transposed(row: Weight) -> Weight:
    return replace(row, transform=transpose, source_shape=row.shape[::-1], bias="required")


class Gpt2(Decoder):
    name = "gpt2"
    model_types = {"gpt2": {"vocab_size": 50257, "n_positions": 1024}}
    eps_key, layer_source, embedding_source, learned_positions = LAYER_NORM_EPS, "h.{}", "wte", True

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.attention, self.inner = Attention(self, None), settings.integer("feed_forward_length")

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        config = configs.renamed(
            config,
            hidden_size="n_embd",
            intermediate_size="n_inner",
            num_hidden_layers="n_layer",
            num_attention_heads="n_head",
            max_position_embeddings="n_positions",
        )
        config.choice("activation_function", configs.GELU)
        config.choice("scale_attn_weights", [True])
        config.choice("scale_attn_by_inverse_layer_idx", [False])
        return configs.sizes(config) | {LAYER_NORM_EPS: config.number("layer_norm_epsilon", 1e-5, low=0, high=1)}

    def weights(self) -> list[Weight]:
        return [
            *super().weights(),
            Weight("position_embd", "wpe", (self.context, self.width)),
            Weight("output_norm", "ln_f", (self.width,), bias="required"),
        ]

    def layer_weights(self, layer: int) -> list[Weight]:
        return [
            Weight("attn_norm", "ln_1", (self.width,), bias="required"),
            _transposed(self.attention.fused_qkv("attn.c_attn")),
            _transposed(Weight("attn_output", "attn.c_proj", (self.width, self.attention.q_width))),
            Weight("ffn_norm", "ln_2", (self.width,), bias="required"),
            _transposed(Weight("ffn_up", "mlp.c_fc", (self.inner, self.width))),
            _transposed(Weight("ffn_down", "mlp.c_proj", (self.width, self.inner))),
        ]

    def hidden(self, g: Graph, w: Weights) -> Node:
        x = g.embed(w.token_embd.weight) + g.embed_positions(w.position_embd.weight)
        for block in g.layers(w.blocks):
            x = x + self.attention(g, block, g.layer_norm(x, block.attn_norm, block.attn_norm_bias, self.eps))
            h = g.layer_norm(x, block.ffn_norm, block.ffn_norm_bias, self.eps)
            x = x + g.linear(gelu_tanh(g.linear(h, block.ffn_up)), block.ffn_down)
        return g.layer_norm(x, w.output_norm, w.output_norm_bias, self.eps)
