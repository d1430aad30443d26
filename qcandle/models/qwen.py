"""Qwen2 and 2.5 add biases to Llama's queries, keys and values; Qwen3 normalizes each head instead. Each has an MoE."""

from typing import Any

from qcandle.models import configs
from qcandle.models.architecture import Weight
from qcandle.models.config_reader import ConfigReader
from qcandle.models.llama import Llama

_CONFIG = {"max_position_embeddings": 32768, "sliding_window": 4096}
_SHARED_SIZE = "expert_shared_feed_forward_length"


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


class Qwen2Moe(Qwen2):
    name = "qwen2moe"
    model_types = {"qwen2_moe": _CONFIG}
    defaults = {"expert_weights_norm": False}
    shared_expert = "gated"

    def __init__(self, settings: ConfigReader) -> None:
        """The first files state only the shared expert's size, which is also that of the chosen experts together."""
        size, used = settings.integer("feed_forward_length"), settings.integer("expert_used_count")
        super().__init__(settings.with_defaults({_SHARED_SIZE: size, "expert_feed_forward_length": size // used}))

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        config.choice("use_sliding_window", [False])
        return configs.swiglu_decoder(config) | experts_from_config(config, shared=True)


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
        return {
            **configs.swiglu_decoder(config),
            **(configs.window(config) if config.flag("use_sliding_window", False) else {}),
            **experts_from_config(config),
        }


def experts_from_config(config: ConfigReader, shared: bool = False) -> dict[str, Any]:
    config.choice("decoder_sparse_step", [1])
    config.choice("mlp_only_layers", [[]])
    return {
        **configs.experts(config),
        "expert_feed_forward_length": config.integer("moe_intermediate_size"),
        "expert_weights_norm": config.flag("norm_topk_prob", False),
        **({_SHARED_SIZE: config.integer("shared_expert_intermediate_size")} if shared else {}),
    }
