"""BERT and RoBERTa, which GGUF both calls bert: bidirectional attention, with a LayerNorm after each sum."""

import re
from dataclasses import replace
from typing import Any, ClassVar

from qcandle.models import configs
from qcandle.models.architecture import LAYER_NORM_EPS, Architecture, Weight, Weights
from qcandle.models.attention import Attention, Pairing, Sources
from qcandle.models.config_reader import MOST, ConfigReader
from qcandle.models.feed_forward import FeedForward
from qcandle.models.feed_forward import Sources as FeedForwardSources
from qcandle.program.functions import gelu
from qcandle.program.graph import Graph
from qcandle.program.node import Node

_TOKEN_TYPES = "tokenizer.ggml.token_type_count"
_OFFSET = "checkpoint_position_offset"  # RoBERTa counts positions from after its padding id. GGUF drops those rows

ROBERTA = {"max_position_embeddings": 512, "pad_token_id": 1}


class Bert(Architecture):
    name = "bert"
    programs = ("encoder",)
    model_types = {"bert": {"vocab_size": 30522, "max_position_embeddings": 512}} | dict.fromkeys(
        ("roberta", "xlm-roberta", "camembert"), ROBERTA
    )
    eps_key, layer_source, learned_positions = LAYER_NORM_EPS, "encoder.layer.{}", True
    ignored = r"(pooler|cls|lm_head)\..*|embeddings\.(position|token_type)_ids"  # the heads that pretraining used
    pairing: ClassVar[Pairing] = None
    sources = Sources("attention", "self.query", "self.key", "self.value", "output.dense")
    norm_sources = ("embeddings.LayerNorm", "attention.output.LayerNorm", "output.LayerNorm")

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.attention = Attention(self, self.pairing, causal=False, sources=self.sources)
        sources = FeedForwardSources("", up="intermediate.dense", down="output.dense")
        self.feed_forward = FeedForward(self, gelu, gated=False, sources=sources)
        self.token_types = settings.integer(_TOKEN_TYPES, 2)

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        config.choice("hidden_act", configs.GELU)
        settings = encoder_settings(config)
        if config.text("model_type") != "bert":
            settings[_OFFSET] = 1 + config.integer("pad_token_id", 1, low=0, high=MOST)
            settings["context_length"] -= settings[_OFFSET]
        return settings

    @classmethod
    def plain_name(cls, name: str) -> str:
        name = re.sub(r"^(bert|roberta|mpnet|nomic_bert)\.", "", name)
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))

    def weights(self) -> list[Weight]:
        offset = self.settings.integer(_OFFSET, 0, low=0)
        positions = Weight(
            "position_embd", "embeddings.position_embeddings", (self.context, self.width),
            lambda table: table.slice(offset, table.rows), source_shape=(offset + self.context, self.width),
        )  # fmt: skip
        return [
            Weight("token_embd", "embeddings.word_embeddings", (self.vocabulary, self.width)),
            Weight("token_types", "embeddings.token_type_embeddings", (self.token_types, self.width), array=True),
            *[positions] * self.learned_positions,
            self.norms()[0],
        ]

    def norms(self) -> list[Weight]:
        """That of the embeddings, and then a layer's two."""
        names = zip(("token_embd_norm", "attn_output_norm", "layer_output_norm"), self.norm_sources, strict=True)
        return [Weight(name, source, (self.width,), bias="required") for name, source in names]

    def layer_weights(self, layer: int) -> list[Weight]:
        rows = [*self.attention.weights(), *self.feed_forward.weights(), *self.norms()[1:]]
        return [replace(row, bias="required") for row in rows]

    def encoder(self, g: Graph, w: Weights) -> dict[str, Node]:
        x = g.embed(w.token_embd.weight)
        if hasattr(w, "token_types"):
            x = x + w.token_types[0]
            if w.reranks and self.token_types > 1:  # the input is 1 for a pair's second text
                x = x + g.input("token_type", 1) * (w.token_types[1] - w.token_types[0])
        if self.learned_positions:
            x = x + g.embed_positions(w.position_embd.weight)
        x = g.layer_norm(x, w.token_embd_norm, w.token_embd_norm_bias, self.eps)
        for block in g.layers(w.blocks):
            x = x + self.attention(g, block, x)
            x = g.layer_norm(x, block.attn_output_norm, block.attn_output_norm_bias, self.eps)
            x = x + self.feed_forward(g, block, x)
            x = g.layer_norm(x, block.layer_output_norm, block.layer_output_norm_bias, self.eps)
        return {"hidden": x}


def encoder_settings(config: ConfigReader) -> dict[str, Any]:
    config.choice("position_embedding_type", ["absolute"])
    config.choice("is_decoder", [False])
    return configs.sizes(config) | {
        LAYER_NORM_EPS: config.number("layer_norm_eps", 1e-12, low=0, high=1),
        "attention.causal": False,
        _TOKEN_TYPES: config.integer("type_vocab_size", 2),
    }
