"""The text models of Mistral Small 3.x and Ministral 3. They are Llama, but Ministral scales up its later queries."""

from typing import Any

import numpy as np

from qcandle.models import configs, rope
from qcandle.models.architecture import Architecture, Weights
from qcandle.models.attention import Attention
from qcandle.models.config_reader import ConfigReader
from qcandle.models.llama import Llama
from qcandle.program.graph import Graph
from qcandle.program.node import Node
from qcandle.program.state import KVCache

_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_MINISTRAL = {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
_TEXT_MODELS = Llama.model_types["mistral"], _MINISTRAL | {"rope_parameters": _YARN}
_TEMPERATURE = "attention.temperature_scale"


class _Attention(Attention):
    """Llama 4's temperature tuning: the queries grow in steps, one for each original context before them."""

    def __init__(self, model: Architecture) -> None:
        super().__init__(model, "interleaved")
        self._beta = model.settings.number(_TEMPERATURE, high=100)
        self._step = model.settings.integer(rope.ORIGINAL, model.context)

    def _scales(self, positions: list[int]) -> np.ndarray:
        return (1 + self._beta * np.log1p(np.array(positions) // self._step)).astype(np.float32)[:, None]

    def attend(self, g: Graph, block: Weights, q: Node, k: Node | None, v: Node | None, cache: KVCache) -> Node:
        q = q * g.of_positions(self._scales) if block.model.context > self._step else q
        return super().attend(g, block, q, k, v, cache)


class Mistral3(Llama):
    name = "mistral3"
    model_types = {"mistral3": {}, "ministral3": {}}

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        if settings.positive(_TEMPERATURE):
            self.attention = _Attention(self)

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        kind = config.choice("model_type", ["mistral", "ministral3", "mistral3"])  # the last if it states none
        config = config.with_defaults(_TEXT_MODELS[kind == "ministral3"])
        settings, parameters = (
            configs.swiglu_decoder(config) | configs.window(config),
            config.section("rope_parameters"),
        )
        if kind == "ministral3" and (beta := parameters.positive("llama_4_scaling_beta")):
            settings |= {_TEMPERATURE: beta, rope.ORIGINAL: parameters.integer("original_max_position_embeddings")}
        return settings
