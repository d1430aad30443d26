"""Qwen2 and 2.5 add biases to Llama's queries, keys and values; Qwen3 and Qwen3-MoE normalize each head instead."""

from typing import Any

from qcandle.models import configs
from qcandle.models.architecture import Weight
from qcandle.models.config_reader import ConfigReader
from qcandle.models.llama import Llama

_CONFIG = {"max_position_embeddings": 32768, "sliding_window": 4096}


class Qwen2(Llama):
    name = "qwen2"
    model_types = {"qwen2": _CONFIG}
    pairing = "halves"

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        settings = configs.swiglu_decoder(config)
        if config.flag("use_sliding_window", False):
            first = config.integer("max_window_layers", 28, low=0)
            settings |= configs.window(config, [layer >= first for layer in range(settings["block_count"])])
        return settings

    def layer_weights(self, layer: int) -> list[Weight]:
        return [*self.norms(), *self.attention.weights(bias="required"), *self.feed_forward.weights()]


class Qwen3(Qwen2):
    name = "qwen3"
    model_types = {"qwen3": _CONFIG | {"head_dim": 128}}

    def layer_weights(self, layer: int) -> list[Weight]:
        return [*Llama.layer_weights(self, layer), *self.attention.head_norms()]


class Qwen3Moe(Qwen3):
    name = "qwen3moe"
    model_types = {"qwen3_moe": _CONFIG}

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        config.choice("decoder_sparse_step", [1])
        config.choice("mlp_only_layers", [[]])
        return {
            **configs.swiglu_decoder(config),
            **(configs.window(config) if config.flag("use_sliding_window", False) else {}),
            **configs.experts(config),
            "expert_feed_forward_length": config.integer("moe_intermediate_size"),
            "expert_weights_norm": config.flag("norm_topk_prob", False),
        }
