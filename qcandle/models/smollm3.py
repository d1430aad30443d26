"""SmolLM3 is Llama with no RoPE in every fourth layer."""

from typing import Any

import numpy as np

from qcandle.models import config, llama
from qcandle.models.architecture import Architecture
from qcandle.models.config_reader import ConfigReader
from qcandle.models.hyperparameters import periodic


def _from_config(source: ConfigReader) -> dict[str, Any]:
    layers = config.layer_count(source)
    rotates = periodic(source.integer("no_rope_layer_interval", 4), layers)
    if "no_rope_layers" in source:  # despite the name, 1 marks a layer that has RoPE
        rotates = [bool(flag) for flag in source.choices("no_rope_layers", layers, [1, 0])]
    settings = llama.from_config(source) | {"attention.rope_pattern": np.array(rotates)}
    if source.flag("use_sliding_window", False):
        settings |= config.window(source, [not flag for flag in rotates])
    return settings


SMOLLM3 = Architecture(
    "smollm3",
    llama.weights,
    llama.forward,
    _from_config,
    {"smollm3": {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6}},
    defaults={"attention.rope_pattern": 4},
    rope="interleaved",
)
