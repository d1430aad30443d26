"""Qwen2 and 2.5 add biases to Llama's queries, keys and values; Qwen3 and Qwen3-MoE normalize each head instead."""

from typing import Any

from qcandle.models import blocks, config, llama
from qcandle.models.architecture import Architecture, Bias, Weight
from qcandle.models.config_reader import ConfigReader
from qcandle.models.hyperparameters import Hyperparameters


def _qwen2_weights(hp: Hyperparameters, bias: Bias = "required") -> list[Weight]:
    return [
        *blocks.embeddings(hp),
        *blocks.norms(hp),
        *blocks.attention_weights(hp, bias=bias),
        *blocks.feed_forward_weights(hp),
    ]


def _qwen3_weights(hp: Hyperparameters) -> list[Weight]:
    return [*_qwen2_weights(hp, bias="optional"), *blocks.head_norms(hp)]


def _from_config(source: ConfigReader) -> dict[str, Any]:
    settings = llama.from_config(source)
    if source.flag("use_sliding_window", False):
        first = source.integer("max_window_layers", 28, low=0)
        settings |= config.window(source, [layer >= first for layer in range(settings["block_count"])])
    return settings


def _moe_from_config(source: ConfigReader) -> dict[str, Any]:
    source.choice("decoder_sparse_step", [1])
    source.choice("mlp_only_layers", [[]])
    return {
        **llama.from_config(source),
        **(config.window(source) if source.flag("use_sliding_window", False) else {}),
        **config.experts(source),
        "expert_feed_forward_length": source.integer("moe_intermediate_size"),
        "expert_weights_norm": source.flag("norm_topk_prob", False),
    }


_CONFIG = {"max_position_embeddings": 32768, "sliding_window": 4096}

QWEN2 = Architecture("qwen2", _qwen2_weights, llama.forward, _from_config, {"qwen2": _CONFIG})
QWEN3 = Architecture("qwen3", _qwen3_weights, llama.forward, _from_config, {"qwen3": _CONFIG | {"head_dim": 128}})
QWEN3_MOE = Architecture("qwen3moe", _qwen3_weights, llama.forward, _moe_from_config, {"qwen3_moe": _CONFIG})
