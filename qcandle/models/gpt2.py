"""GPT-2: learned positions, LayerNorm and biases everywhere."""

from typing import Any

from qcandle.models import blocks, config
from qcandle.models.architecture import Architecture, Weight, Weights
from qcandle.models.config_reader import ConfigReader
from qcandle.models.hyperparameters import Hyperparameters
from qcandle.models.transforms import transpose
from qcandle.program.graph import Graph, Node


def _weights(hp: Hyperparameters) -> list[Weight]:
    return [
        *blocks.embeddings(hp, "wte"),
        Weight("position_embd", "wpe", (hp.context, hp.width)),
        Weight("output_norm", "ln_f", (hp.width,), bias="required"),
        Weight("blk.{}.attn_norm", "h.{}.ln_1", (hp.width,), bias="required"),
        blocks.fused_qkv(hp, "h.{}.attn.c_attn", transpose, "required"),
        Weight("blk.{}.attn_output", "h.{}.attn.c_proj", (hp.width, hp.q_width), transpose, "required"),
        Weight("blk.{}.ffn_norm", "h.{}.ln_2", (hp.width,), bias="required"),
        Weight("blk.{}.ffn_up", "h.{}.mlp.c_fc", (hp.hidden, hp.width), transpose, "required"),
        Weight("blk.{}.ffn_down", "h.{}.mlp.c_proj", (hp.width, hp.hidden), transpose, "required"),
    ]


def _forward(g: Graph, hp: Hyperparameters, w: Weights) -> Node:
    x = g.embed(w.token_embd.weight) + g.embed_positions(w.position_embd.weight)
    for block in w.blocks:
        x = x + blocks.attention(g, hp, block, g.layer_norm(x, block.attn_norm, block.attn_norm_bias, hp.norm_eps))
        h = g.layer_norm(x, block.ffn_norm, block.ffn_norm_bias, hp.norm_eps)
        x = x + g.linear(g.linear(h, block.ffn_up, "gelu"), block.ffn_down)
    return g.linear(g.layer_norm(x, w.output_norm, w.output_norm_bias, hp.norm_eps), w.output or w.token_embd)


def _from_config(source: ConfigReader) -> dict[str, Any]:
    source = config.renamed(
        source,
        hidden_size="n_embd",
        intermediate_size="n_inner",
        num_hidden_layers="n_layer",
        num_attention_heads="n_head",
        max_position_embeddings="n_positions",
    )
    source.choice("activation_function", config.GELU)
    source.choice("scale_attn_weights", [True])
    source.choice("scale_attn_by_inverse_layer_idx", [False])
    eps = source.number("layer_norm_epsilon", 1e-5, low=0, high=1)
    return config.sizes(source) | {"attention.layer_norm_epsilon": eps}


GPT2 = Architecture(
    "gpt2", _weights, _forward, _from_config, {"gpt2": {"vocab_size": 50257, "n_positions": 1024}}, rope=None
)
