"""Nemotron-H and Nemotron Nano 2 and 3. A layer is one of: Mamba-2, attention with no RoPE, a feed-forward network.

The feed-forward networks have a squared ReLU and no gate. In Nemotron 3 they are mixtures of experts.
"""

from collections.abc import Sized
from typing import Any

import numpy as np

from qcandle.models import attention, configs, feed_forward, rope, selective_scan
from qcandle.models.architecture import LAYER_NORM_EPS, RMS_EPS, Architecture, Weight
from qcandle.models.config_reader import ConfigReader
from qcandle.models.feed_forward import Experts, FeedForward
from qcandle.models.mamba2 import Mamba2, Mixer
from qcandle.program.functions import relu
from qcandle.program.node import Node

_KINDS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_CONFIG = {"max_position_embeddings": 4096, "num_key_value_heads": 8, "tie_word_embeddings": False}
_SOURCES = feed_forward.Sources("mixer")


def squared_relu(x: Node) -> Node:
    positive = relu(x)
    return positive * positive


def _pattern(config: ConfigReader) -> str:
    """A letter of `_KINDS` for each layer. The Hub's configs have that, and transformers 5 saves a list."""
    if isinstance(listed := config.values.get("layers_block_type"), Sized):
        return "".join(_KINDS[kind] for kind in config.choices("layers_block_type", len(listed), _KINDS))
    pattern = config.text("hybrid_override_pattern")
    if set(pattern) - set(_KINDS.values()):
        raise config.error(f"hybrid_override_pattern should be made of M, *, - and E, but is {pattern[:80]!r}")
    return pattern


class NemotronH(Mamba2):
    name = "nemotron_h"
    model_types = {"nemotron_h": _CONFIG}
    ignored = r"mtp\..*"

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(rope.switched_off(settings))
        self.attention = attention.Attention(self, "interleaved", sources=attention.Sources("mixer"))
        self.hidden_sizes = settings.layer_integers("feed_forward_length", self.stored_layers)

    @classmethod
    def for_config(cls, config: ConfigReader) -> type[Architecture]:
        return NemotronHMoe if "E" in _pattern(config) else NemotronH

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        config.choice("mlp_hidden_act", ["relu2"])
        config.choice("mamba_hidden_act", ["silu"])
        config = configs.renamed(
            config, head_dim="attention_head_dim", n_groups="mamba_n_groups", conv_kernel="mamba_d_conv",
            time_step_limit="mamba_dt_limit",
        )  # fmt: skip
        kinds, eps = np.array(list(_pattern(config))), config.number("layer_norm_epsilon", 1e-5, low=0, high=1)
        settings = configs.sizes(config.with_defaults({"num_hidden_layers": len(kinds), "head_dim": 128}))
        inner_size = config.integer("mamba_num_heads") * config.integer("mamba_head_dim")
        return settings | {
            "feed_forward_length": np.isin(kinds, ["-", "E"]) * np.int32(settings["feed_forward_length"]),
            "attention.head_count_kv": (kinds == "*") * np.int32(settings["attention.head_count_kv"]),
            RMS_EPS: eps,
            LAYER_NORM_EPS: eps,  # llama.cpp requires it
            **selective_scan.from_config(
                config, heads="mamba_num_heads", inner_size=inner_size, groups="n_groups", state="ssm_state_size",
                taps="conv_kernel",
            ),
        }  # fmt: skip

    def feed_forward(self, hidden: int) -> FeedForward | Experts:
        return FeedForward(self, squared_relu, gated=False, sources=_SOURCES, hidden=hidden)

    def mixer(self, layer: int) -> tuple[Mixer, list[Weight]]:
        if hidden := self.hidden_sizes[layer]:
            network = self.feed_forward(hidden)
            return network, network.weights()
        return (self.attention, self.attention.weights()) if self.attention.present[layer] else super().mixer(layer)

    def weights(self) -> list[Weight]:
        return [*super().weights(), *rope.weights(self.attention.rotary)]


class NemotronHMoe(NemotronH):
    name = "nemotron_h_moe"
    defaults = {"expert_gating_func": feed_forward.SIGMOID}

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        if "-" in _pattern(config):
            raise config.error("GGUF cannot hold a Nemotron-H that has both dense and expert layers")
        return super().from_config(config) | {
            "expert_count": config.integer("n_routed_experts"),
            "expert_used_count": config.integer("num_experts_per_tok"),
            "expert_feed_forward_length": config.integer("moe_intermediate_size"),
            "expert_shared_feed_forward_length": config.integer("moe_shared_expert_intermediate_size"),
            "expert_gating_func": feed_forward.SIGMOID,
            "expert_weights_norm": config.flag("norm_topk_prob", True),
            "expert_weights_scale": config.number("routed_scaling_factor", 1),
            "expert_group_count": config.integer("n_group", 1),
            "expert_group_used_count": config.integer("topk_group", 1),
            "moe_latent_size": config.choice("moe_latent_size", [0]),
        }

    def feed_forward(self, hidden: int) -> Experts:
        self.settings.choice("moe_latent_size", [0])
        return Experts(self, squared_relu, gated=False, sources=_SOURCES, selection_bias="required", shared="plain")
