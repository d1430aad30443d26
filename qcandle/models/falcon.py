"""Falcon runs attention and the feed-forward network side by side: from one norm in 7B, and from two in 40B."""

from typing import Any

from qcandle.models import blocks, config, rope
from qcandle.models.architecture import Architecture, Weight, Weights
from qcandle.models.config_reader import ConfigReader
from qcandle.models.hyperparameters import Hyperparameters
from qcandle.models.transforms import ungroup
from qcandle.program.graph import Graph, Node


def _weights(hp: Hyperparameters) -> list[Weight]:
    return [
        *blocks.embeddings(hp, "word_embeddings"),
        Weight("output_norm", "ln_f", (hp.width,), bias="required"),
        Weight("blk.{}.attn_norm", "h.{}.input_layernorm|h.{}.ln_mlp", (hp.width,), bias="required"),
        Weight("blk.{}.attn_norm_2", "h.{}.ln_attn", (hp.width,), bias="required", optional=True),
        blocks.fused_qkv(hp, "h.{}.self_attention.query_key_value", ungroup, bias="optional"),
        Weight("blk.{}.attn_output", "h.{}.self_attention.dense", (hp.width, hp.q_width), bias="optional"),
        Weight("blk.{}.ffn_up", "h.{}.mlp.dense_h_to_4h", (hp.hidden, hp.width), bias="optional"),
        Weight("blk.{}.ffn_down", "h.{}.mlp.dense_4h_to_h", (hp.width, hp.hidden), bias="optional"),
    ]


def _forward(g: Graph, hp: Hyperparameters, w: Weights) -> Node:
    x = g.embed(w.token_embd.weight)
    for block in w.blocks:
        h = attended = g.layer_norm(x, block.attn_norm, block.attn_norm_bias, hp.norm_eps)
        if block.attn_norm_2 is not None:
            attended = g.layer_norm(x, block.attn_norm_2, block.attn_norm_2_bias, hp.norm_eps)
        x = x + blocks.attention(g, hp, block, attended)
        x = x + g.linear(g.linear(h, block.ffn_up, "gelu"), block.ffn_down)
    return g.linear(g.layer_norm(x, w.output_norm, w.output_norm_bias, hp.norm_eps), w.output or w.token_embd)


def _from_config(source: ConfigReader) -> dict[str, Any]:
    source = config.renamed(
        source,
        num_hidden_layers="n_layer",
        num_attention_heads="n_head",
        num_kv_heads="n_head_kv",
        intermediate_size="ffn_hidden_size",
    )
    source.choice("alibi", [False])
    source.choice("parallel_attn", [True])
    source.choice("activation", config.GELU)
    settings = config.sizes(source)
    grouped = source.flag("new_decoder_architecture", False) or not source.flag("multi_query", True)
    return {
        **settings,
        **rope.from_config(source, settings["attention.key_length"]),
        "attention.head_count_kv": source.integer("num_kv_heads", settings["attention.head_count"]) if grouped else 1,
        "attention.layer_norm_epsilon": source.number("layer_norm_epsilon", 1e-5, low=0, high=1),
    }


_CONFIG = {"max_position_embeddings": 2048}

FALCON = Architecture(
    "falcon",
    _weights,
    _forward,
    _from_config,
    {"falcon": _CONFIG, "RefinedWebModel": _CONFIG, "RefinedWeb": _CONFIG | {"new_decoder_architecture": True}},
)
