"""Gemma 2 and Gemma 3: a norm on both sides of each block, local and global layers, and scaled embeddings."""

from typing import Any

from qcandle.models import blocks, config
from qcandle.models.architecture import Architecture, Weight, Weights
from qcandle.models.config_reader import ConfigReader
from qcandle.models.hyperparameters import Hyperparameters, periodic
from qcandle.models.transforms import plus_one
from qcandle.program.graph import Graph, Node


def _gemma2_weights(hp: Hyperparameters) -> list[Weight]:
    return [
        *blocks.embeddings(hp),
        Weight("output_norm", "norm", (hp.width,), plus_one),
        Weight("blk.{}.attn_norm", "layers.{}.input_layernorm", (hp.width,), plus_one),
        *blocks.attention_weights(hp),
        Weight("blk.{}.post_attention_norm", "layers.{}.post_attention_layernorm", (hp.width,), plus_one),
        Weight("blk.{}.ffn_norm", "layers.{}.pre_feedforward_layernorm", (hp.width,), plus_one),
        *blocks.gated_weights(hp),
        Weight("blk.{}.post_ffw_norm", "layers.{}.post_feedforward_layernorm", (hp.width,), plus_one),
    ]


def _gemma3_weights(hp: Hyperparameters) -> list[Weight]:
    return [*_gemma2_weights(hp), *blocks.head_norms(hp, plus_one)]


def _forward(g: Graph, hp: Hyperparameters, w: Weights) -> Node:
    # llama.cpp's files state no attention scale. Only the 27B models' is unusual, and their depth gives them away.
    is_27b = hp.layers == (62 if hasattr(w.blocks[0], "attn_q_norm") else 46)
    scale = max(hp.width // hp.heads, 1) ** -0.5 if is_27b else None
    x = g.embed(w.token_embd.weight, scale=hp.width**0.5)
    for block in w.blocks:
        h = blocks.attention(g, hp, block, g.rms_norm(x, block.attn_norm, hp.norm_eps), scale)
        x = x + g.rms_norm(h, block.post_attention_norm, hp.norm_eps)
        h = g.gated(g.rms_norm(x, block.ffn_norm, hp.norm_eps), block.ffn_gate, block.ffn_up, "gelu")
        x = x + g.rms_norm(g.linear(h, block.ffn_down), block.post_ffw_norm, hp.norm_eps)
    return g.linear(g.rms_norm(x, w.output_norm, hp.norm_eps), w.output or w.token_embd, cap=hp.logit_cap)


def _from_config(source: ConfigReader) -> dict[str, Any]:
    source.choice("hidden_activation", config.GELU)
    source.choice("use_bidirectional_attention", [False])
    return config.rotary_decoder(source) | {
        "attention.scale": source.number("query_pre_attn_scalar") ** -0.5,
        "final_logit_softcapping": source.number("final_logit_softcapping", 0, low=0),
    }


def _gemma2_from_config(source: ConfigReader) -> dict[str, Any]:
    cap = source.number("attn_logit_softcapping", 0, low=0)
    return _from_config(source) | config.window(source, period=2) | {"attn_logit_softcapping": cap}


def _gemma3_from_config(source: ConfigReader) -> dict[str, Any]:
    sliding = periodic(source.integer("sliding_window_pattern", 6), config.layer_count(source))
    local = source.section("rope_parameters").section("sliding_attention")
    local.choice("rope_type", ["default"])
    base = local.number("rope_theta", source.number("rope_local_base_freq", 10000))
    return _from_config(source) | config.window(source, sliding, period=6) | {"rope.freq_base_swa": base}


# The configs of the multimodal models leave out everything that equals these.
_CONFIG = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3_CONFIG = _CONFIG | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}

GEMMA2 = Architecture(
    "gemma2",
    _gemma2_weights,
    _forward,
    _gemma2_from_config,
    {"gemma2": _CONFIG | _CAPS | {"vocab_size": 256000, "max_position_embeddings": 8192}},
    defaults=_CAPS | {"attention.sliding_window": 4096, "attention.sliding_window_pattern": 2},
)
GEMMA3 = Architecture(
    "gemma3",
    _gemma3_weights,
    _forward,
    _gemma3_from_config,
    {"gemma3": _GEMMA3_CONFIG, "gemma3_text": _GEMMA3_CONFIG},
    defaults={"attention.sliding_window_pattern": 6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4},
)
