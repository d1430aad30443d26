"""Llama 1 to 3, TinyLlama, SmolLM2, Mistral and Mixtral, which GGUF all calls llama."""

from typing import Any

from qcandle.models import blocks, config
from qcandle.models.architecture import Architecture, Weight, Weights
from qcandle.models.config_reader import ConfigReader
from qcandle.models.hyperparameters import Hyperparameters
from qcandle.models.transforms import interleave
from qcandle.program.graph import Graph, Node


def weights(hp: Hyperparameters) -> list[Weight]:
    return [
        *blocks.embeddings(hp),
        *blocks.norms(hp),
        *blocks.attention_weights(hp, rotary=interleave),
        *blocks.feed_forward_weights(hp),
    ]


def forward(g: Graph, hp: Hyperparameters, w: Weights) -> Node:
    x = g.embed(w.token_embd.weight)
    for block in w.blocks:
        x = x + blocks.attention(g, hp, block, g.rms_norm(x, block.attn_norm, hp.norm_eps))
        x = x + blocks.feed_forward(g, hp, block, g.rms_norm(x, block.ffn_norm, hp.norm_eps))
    return g.linear(g.rms_norm(x, w.output_norm, hp.norm_eps), w.output or w.token_embd)


def from_config(source: ConfigReader) -> dict[str, Any]:
    source.choice("hidden_act", ["silu", "swish"])
    return config.rotary_decoder(source)


def _from_config(source: ConfigReader) -> dict[str, Any]:
    kind = source.text("model_type")
    window = {} if kind == "llama" else config.window(source)  # some Llama configs carry a window that nothing reads
    return from_config(source) | window | (config.experts(source) if kind == "mixtral" else {})


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_MIXTRAL = {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts": 8, "num_experts_per_tok": 2}

LLAMA = Architecture(
    "llama",
    weights,
    forward,
    _from_config,
    {
        "llama": {"max_position_embeddings": 2048},
        "mistral": _MISTRAL,
        "ministral": _MISTRAL,
        "mixtral": _MISTRAL | _MIXTRAL,
    },
    rope="interleaved",
)
