"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases and a clamped SwiGLU."""

import re
from dataclasses import replace
from typing import Any

from qcandle.loaders.interleaved import alternate_columns, alternate_rows
from qcandle.models import configs, transforms
from qcandle.models.architecture import Weight, Weights
from qcandle.models.config_reader import ConfigReader
from qcandle.models.feed_forward import Experts, Sources
from qcandle.models.llama import Llama
from qcandle.program.functions import maximum, minimum, sigmoid
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.quant.tensor import Tensor

_CONFIG = {"max_position_embeddings": 131072, "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128}
_CONFIG |= {"rope_theta": 150000}
_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?")


class GptOss(Llama):
    name = "gpt-oss"
    model_types = {"gpt_oss": _CONFIG | _SWIGLU | {"rms_norm_eps": 1e-5}}
    defaults = {**_SWIGLU, "attention.sliding_window_pattern": 2, "rope.scaling.yarn_truncate": False}
    pairing = "halves"

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        alpha, limit = (settings.number(key, high=1e4) for key in _SWIGLU)

        def clamped_swiglu(gate: Node, up: Node) -> Node:
            gate = minimum(gate, limit)
            return gate * sigmoid(gate * alpha) * (maximum(minimum(up, limit), -limit) + 1.0)

        self.feed_forward = Experts(self, clamped_swiglu, sources=Sources("mlp", router="router"), bias="required")

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        return {
            **configs.swiglu_decoder(config),
            **configs.window(config, period=2),
            **configs.experts(config),
            **{key: config.number(key) for key in _SWIGLU},
            "expert_feed_forward_length": config.integer("intermediate_size"),
        }

    @classmethod
    def plain_tensors(cls, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Experts are stacked, gate and up alternate, and matrices of floats are [inputs, outputs]."""
        if not (stacked := _STACKED.fullmatch(name)) or len(tensor.shape) != (2 if stacked[3] else 3):
            return {name: tensor}
        (module, matrices, bias), rows, tensors = stacked.groups(), tensor.rows // tensor.shape[0], {}
        for index in range(tensor.shape[0]):
            expert = replace(tensor.slice(index * rows, (index + 1) * rows), shape=tensor.shape[1:])
            expert = transforms.transpose(expert) if tensor.format.block == 1 else expert
            parts = [expert] if matrices == "down" else alternate_columns(expert) if bias else alternate_rows(expert)
            for matrix, part in zip(matrices.split("_"), parts, strict=True):
                tensors[f"{module}.{index}.{matrix}_proj.{'bias' if bias else 'weight'}"] = part
        return tensors

    def layer_weights(self, layer: int) -> list[Weight]:
        return [
            self.norm("attn_norm", "input_layernorm"),
            *(replace(row, bias="required") for row in self.attention.weights()),
            self.attention.sinks(),
            self.norm("post_attention_norm", "post_attention_layernorm"),
            *self.feed_forward.weights(),
        ]

    def hidden(self, g: Graph, w: Weights) -> Node:
        x = g.embed(w.token_embd.weight)
        for block in g.layers(w.blocks):
            x = x + self.attention(g, block, g.rms_norm(x, block.attn_norm, self.eps))
            x = x + self.feed_forward(g, block, g.rms_norm(x, block.post_attention_norm, self.eps))
        return g.rms_norm(x, w.output_norm, self.eps)
