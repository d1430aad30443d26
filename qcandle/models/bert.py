"""BERT and its small descendants, such as MiniLM: bidirectional attention, with a LayerNorm after each sum."""

import re
from typing import Any

from qcandle.models import configs
from qcandle.models.architecture import LAYER_NORM_EPS, Architecture, Weight, Weights
from qcandle.models.attention import Attention
from qcandle.models.config_reader import ConfigReader
from qcandle.program.functions import gelu
from qcandle.program.graph import Graph
from qcandle.program.node import Node

_TOKEN_TYPES = "tokenizer.ggml.token_type_count"


class Bert(Architecture):
    name = "bert"
    programs = ("encoder",)
    model_types = {"bert": {"vocab_size": 30522, "max_position_embeddings": 512}}
    eps_key, layer_source, learned_positions = LAYER_NORM_EPS, "encoder.layer.{}", True
    ignored = r"(pooler|cls)\..*|embeddings\.(position|token_type)_ids"  # the heads that pretraining used

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.attention, self.inner = Attention(self, None, causal=False), settings.integer("feed_forward_length")
        self.token_types = settings.integer(_TOKEN_TYPES, 2)

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        config.choice("hidden_act", configs.GELU)
        config.choice("position_embedding_type", ["absolute"])
        config.choice("is_decoder", [False])
        return configs.sizes(config) | {
            LAYER_NORM_EPS: config.number("layer_norm_eps", 1e-12, low=0, high=1),
            "attention.causal": False,
            _TOKEN_TYPES: config.integer("type_vocab_size", 2),
        }

    @classmethod
    def plain_name(cls, name: str) -> str:
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name.removeprefix("bert.")))

    def weights(self) -> list[Weight]:
        return [
            Weight("token_embd", "embeddings.word_embeddings", (self.vocabulary, self.width)),
            Weight("token_types", "embeddings.token_type_embeddings", (self.token_types, self.width), array=True),
            Weight("position_embd", "embeddings.position_embeddings", (self.context, self.width)),
            Weight("token_embd_norm", "embeddings.LayerNorm", (self.width,), bias="required"),
        ]

    def layer_weights(self, layer: int) -> list[Weight]:
        width, q_width, kv_width = self.width, self.attention.q_width, self.attention.kv_width
        rows = [
            ("attn_q", "attention.self.query", (q_width, width)),
            ("attn_k", "attention.self.key", (kv_width, width)),
            ("attn_v", "attention.self.value", (kv_width, width)),
            ("attn_output", "attention.output.dense", (width, q_width)),
            ("attn_output_norm", "attention.output.LayerNorm", (width,)),
            ("ffn_up", "intermediate.dense", (self.inner, width)),
            ("ffn_down", "output.dense", (width, self.inner)),
            ("layer_output_norm", "output.LayerNorm", (width,)),
        ]
        return [Weight(*row, bias="required") for row in rows]

    def encoder(self, g: Graph, w: Weights) -> dict[str, Node]:
        x = g.embed(w.token_embd.weight) + w.token_types[0] + g.embed_positions(w.position_embd.weight)
        if w.reranks and self.token_types > 1:  # the input is 1 for a pair's second text
            x = x + g.input("token_type", 1) * (w.token_types[1] - w.token_types[0])
        x = g.layer_norm(x, w.token_embd_norm, w.token_embd_norm_bias, self.eps)
        for block in g.layers(w.blocks):
            x = x + self.attention(g, block, x)
            x = g.layer_norm(x, block.attn_output_norm, block.attn_output_norm_bias, self.eps)
            x = x + g.linear(gelu(g.linear(x, block.ffn_up)), block.ffn_down)
            x = g.layer_norm(x, block.layer_output_norm, block.layer_output_norm_bias, self.eps)
        return {"hidden": x}
