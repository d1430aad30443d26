"""Qwen3-Next, and Qwen3.5, 3.6 and 3.8, dense or MoE: three Gated DeltaNet layers to each layer of gated attention.

Qwen3.5's multimodal RoPE turns the pairs by a token's time, row and column in turn. In text these are all the same.
"""

from typing import Any, ClassVar

import numpy as np

from qcandle.models import configs, delta_net, mtp, qwen
from qcandle.models.architecture import Weight, Weights
from qcandle.models.attention import Attention
from qcandle.models.config_reader import ConfigReader, periodic
from qcandle.models.llama import Llama
from qcandle.models.transforms import plus_one
from qcandle.program.graph import Graph
from qcandle.program.node import Node

_CONFIG = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
_MOE_CONFIG = _CONFIG | {"num_key_value_heads": 2, "norm_topk_prob": True}
_RECURRENT, _INTERVAL = "attention.recurrent_layers", "full_attention_interval"
_SECTIONS = "rope.dimension_sections"
_MTP = mtp.Sources("mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")


class Qwen35(mtp.MtpDecoder, Llama):
    name = "qwen35"
    model_types = {"qwen3_5": _CONFIG, "qwen3_5_text": _CONFIG}
    defaults = {_INTERVAL: 4}
    pairing, norm_transform, ignored = "halves", plus_one, r"(visual|mtp)\..*"
    mtp_sources = _MTP
    recurrence: ClassVar[type[delta_net.DeltaNet]] = delta_net.DeltaNet

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.attention, self.delta_net = Attention(self, "halves", gated=True), self.recurrence(self)
        self.recurrent = settings.layer_flags(_RECURRENT if _RECURRENT in settings else _INTERVAL, self.stored_layers)
        self.recurrent[self.layers :] = [False] * (self.stored_layers - self.layers)
        if _SECTIONS in settings and (rotary := self.attention.rotary):
            sections = np.array([*settings.integers(_SECTIONS, None), 0, 0, 0])
            turn, axis = np.divmod(np.arange(rotary.size // 2), 3)
            rotary.axes = np.where(turn < sections[axis], axis, 0)

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        layers, interval = configs.layer_count(config), config.integer(_INTERVAL, 4)
        recurrent = periodic(interval, layers)
        if "layer_types" in config:
            kinds = config.choices("layer_types", layers, ["linear_attention", "full_attention"])
            recurrent = [kind == "linear_attention" for kind in kinds]
        rope = config.section("rope_parameters" if "rope_parameters" in config else "rope_scaling")
        sections = rope.integers("mrope_section", 3) if "mrope_section" in rope else [11, 11, 10]
        return {
            **configs.swiglu_decoder(config),
            **delta_net.from_config(config),
            **(qwen.experts_from_config(config, shared=True) if cls.shared_expert else {}),
            _SECTIONS: np.array([*sections, 0], np.int32),
            _INTERVAL: interval,
            _RECURRENT: np.array(recurrent),
        }

    @classmethod
    def with_head(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return super().with_head(settings) | {_RECURRENT: np.append(settings[_RECURRENT], False)}

    def layer_weights(self, layer: int) -> list[Weight]:
        attention = [*self.attention.weights(), *self.attention.head_norms(plus_one)]
        return [
            self.norm("attn_norm", "input_layernorm"),
            *(self.delta_net.weights() if self.recurrent[layer] else attention),
            self.norm("post_attention_norm", "post_attention_layernorm"),
            *self.feed_forward.weights(),
        ]

    def layer(self, g: Graph, block: Weights, x: Node) -> Node:
        mixer = self.delta_net if self.recurrent[block.layer] else self.attention
        x = x + mixer(g, block, g.rms_norm(x, block.attn_norm, self.eps))
        return x + self.feed_forward(g, block, g.rms_norm(x, block.post_attention_norm, self.eps))


class Qwen35Moe(Qwen35):
    name = "qwen35moe"
    model_types = {"qwen3_5_moe": _MOE_CONFIG, "qwen3_5_moe_text": _MOE_CONFIG}
    shared_expert = "gated"


class Qwen3Next(Qwen35Moe):
    name = "qwen3next"
    model_types = {"qwen3_next": _MOE_CONFIG}
    recurrence = delta_net.FusedDeltaNet

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        return {key: value for key, value in super().from_config(config).items() if key != _SECTIONS}
