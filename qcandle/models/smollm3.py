"""SmolLM3 is Llama with no RoPE in every fourth layer."""

from typing import Any

import numpy as np

from qcandle.models import configs
from qcandle.models.config_reader import ConfigReader, periodic
from qcandle.models.llama import Llama


class SmolLM3(Llama):
    name = "smollm3"
    model_types = {"smollm3": {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6}}
    defaults = {"attention.rope_pattern": 4}

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        layers = configs.layer_count(config)
        rotates = periodic(config.integer("no_rope_layer_interval", 4), layers)
        if "no_rope_layers" in config:  # despite the name, 1 marks a layer that has RoPE
            rotates = [bool(flag) for flag in config.choices("no_rope_layers", layers, [1, 0])]
        settings = configs.swiglu_decoder(config) | {"attention.rope_pattern": np.array(rotates)}
        if config.flag("use_sliding_window", False):
            settings |= configs.window(config, [not flag for flag in rotates])
        return settings
