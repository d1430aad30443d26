"""Granite 3 and 4: Llama with multipliers for the embeddings, the attention scores, the residuals and the logits.

They may have experts, and in Granite 4.0-H most layers have Mamba-2 in place of attention, which then has no RoPE.
"""

import re
from typing import Any

import numpy as np

from qcandle.models import configs, rope, selective_scan
from qcandle.models.architecture import Architecture, Weight, Weights
from qcandle.models.config_reader import ConfigReader
from qcandle.models.feed_forward import Sources, dense_or_experts
from qcandle.models.llama import Llama
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.quant.tensor import Tensor

_CONFIG = {"max_position_embeddings": 2048, "tie_word_embeddings": False}
_MOE = _CONFIG | {"num_local_experts": 8, "num_experts_per_tok": 2}
_HYBRID = _MOE | {"shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256}
_SOURCES = Sources("mlp|block_sparse_moe|shared_mlp", router="router.layer|router", shared="")
_HAS_ROPE = "rope.scaling.finetuned"  # llama.cpp's name for it in this family
_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",  # this one divides
}


def _attends(config: ConfigReader) -> np.ndarray:
    kinds = ["attention", "full_attention", "mamba", "linear_attention"]
    return np.isin(config.choices("layer_types", configs.layer_count(config), kinds), kinds[:2])


class Granite(Llama):
    name = "granite"
    model_types = {"granite": _CONFIG}

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings if settings.flag(_HAS_ROPE, True) else rope.switched_off(settings))
        self.feed_forward = dense_or_experts(self, _SOURCES, shared="plain")
        self.scan = None if all(self.attention.present) else selective_scan.SelectiveScan(self)
        self.scales = {key: settings.positive(key) or 1.0 for key in _MULTIPLIERS}

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        settings = configs.swiglu_decoder(config) | {key: config.number(name, 1) for key, name in _MULTIPLIERS.items()}
        shared = config.integer("shared_intermediate_size", 0, low=0)
        if config.integer("num_local_experts", 0, low=0):
            settings |= configs.experts(config) | {"expert_shared_feed_forward_length": shared}
        elif shared:
            settings["feed_forward_length"] = shared
        if config.text("model_type") == "granitemoehybrid":
            settings[_HAS_ROPE] = config.text("position_embedding_type", "nope") == "rope"
        return settings

    @classmethod
    def plain_name(cls, name: str) -> str:
        name = name.replace("input_linear", "gate_up_proj").replace("output_linear", "down_proj")
        return re.sub(r"block_sparse_moe\.(?=\w+_proj)", "block_sparse_moe.experts.", name)

    @classmethod
    def plain_tensors(cls, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if not name.endswith("shared_mlp.gate_up_proj.weight"):
            return {name: tensor}
        gate, up = tensor.slice(0, tensor.rows // 2), tensor.slice(tensor.rows // 2, tensor.rows)
        return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}

    def layer_weights(self, layer: int) -> list[Weight]:
        if self.scan and not self.attention.present[layer]:
            return [*self.norms(), *self.scan.weights("mamba"), *self.feed_forward.weights()]
        return super().layer_weights(layer)

    def hidden(self, g: Graph, w: Weights) -> Node:
        x, scale = g.embed(w.token_embd.weight, self.scales["embedding_scale"]), self.scales["residual_scale"]
        for block in g.layers(w.blocks):
            mixer = self.scan if self.scan and not self.attention.present[block.layer] else self.attention
            x = x + mixer(g, block, g.rms_norm(x, block.attn_norm, self.eps)) * scale
            x = x + self.feed_forward(g, block, g.rms_norm(x, block.ffn_norm, self.eps)) * scale
        return g.rms_norm(x, w.output_norm, self.eps)

    def logits(self, g: Graph, w: Weights, x: Node) -> Node:
        return super().logits(g, w, x) / self.scales["logit_scale"]


class GraniteMoe(Granite):
    name = "granitemoe"
    model_types = {"granitemoe": _MOE, "granitemoeshared": _MOE}


class GraniteHybrid(Granite):
    name = "granitehybrid"
    model_types = {"granitemoehybrid": _HYBRID}

    @classmethod
    def for_config(cls, config: ConfigReader) -> type[Architecture]:
        """The dense Granite 4 has this model type too."""
        if not _attends(config).all():
            return cls
        return GraniteMoe if config.integer("num_local_experts", 0, low=0) else Granite

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        settings = super().from_config(config)
        settings["attention.head_count_kv"] = _attends(config) * np.int32(settings["attention.head_count_kv"])
        return settings | selective_scan.from_config(
            config, heads="mamba_n_heads", inner_size=config.integer("mamba_expand", 2) * settings["embedding_length"],
            groups="mamba_n_groups", state="mamba_d_state", taps="mamba_d_conv",
        )  # fmt: skip
