"""The parts of config.json that the families share, as GGUF settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qcandle.models import rope
from qcandle.models.config_reader import LARGEST, MOST, ConfigReader, periodic

GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")
"""A family runs all of them as its own form. The tanh approximation is within 5e-4 of the exact one."""


def layer_count(config: ConfigReader) -> int:
    return config.integer("num_hidden_layers", high=MOST)


def renamed(config: ConfigReader, **older: str) -> ConfigReader:
    """Gives each key that is absent the value that the config has under its `older` name."""
    return config.with_defaults({key: config.values[old] for key, old in older.items() if old in config})


def sizes(config: ConfigReader) -> dict[str, Any]:
    width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_size = config.integer("head_dim", width // heads, high=MOST)
    return {
        "vocab_size": config.integer("vocab_size"),
        "context_length": min(config.integer("max_position_embeddings", high=2**64), LARGEST),
        "block_count": layer_count(config),
        "embedding_length": width,
        "feed_forward_length": config.integer("intermediate_size", 4 * width),
        "attention.head_count": heads,
        "attention.head_count_kv": config.integer("num_key_value_heads", heads),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
    }


def rotary_decoder(config: ConfigReader) -> dict[str, Any]:
    """The sizes, RMS norm and RoPE of Llama and its descendants."""
    settings = sizes(config)
    settings["attention.layer_norm_rms_epsilon"] = config.number("rms_norm_eps", 1e-6, low=0, high=1)
    return settings | rope.from_config(config, settings["attention.key_length"])


def swiglu_decoder(config: ConfigReader) -> dict[str, Any]:
    config.choice("hidden_act", ["silu", "swish"])
    return rotary_decoder(config)


def window(config: ConfigReader, sliding: Sequence[bool] | None = None, period: int = 0) -> dict[str, Any]:
    """`sliding` has a flag per layer, for a config with no `layer_types`. GGUF readers assume `period`."""
    layers, size = layer_count(config), config.integer("sliding_window", 0, low=0)
    if "layer_types" in config:
        kinds = config.choices("layer_types", layers, ["full_attention", "sliding_attention"])
        sliding = [kind == "sliding_attention" for kind in kinds]
    if sliding is None or list(sliding) == periodic(period, layers):
        return {"attention.sliding_window": size} if size or period else {}
    return {"attention.sliding_window": size, "attention.sliding_window_pattern": np.array(sliding)}


def experts(config: ConfigReader) -> dict[str, Any]:
    count = config.integer("num_local_experts" if "num_local_experts" in config else "num_experts", high=MOST)
    return {"expert_count": count, "expert_used_count": config.integer("num_experts_per_tok", high=count)}
