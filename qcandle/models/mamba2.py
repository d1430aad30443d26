"""Mamba-2, such as Codestral Mamba: every layer is a selective scan, with no attention and no feed-forward network."""

from collections.abc import Callable
from typing import Any

from qcandle.models import configs, selective_scan
from qcandle.models.architecture import RMS_EPS, Weight, Weights
from qcandle.models.config_reader import ConfigReader
from qcandle.models.decoder import Decoder
from qcandle.program.graph import Graph
from qcandle.program.node import Node

Mixer = Callable[[Graph, Weights, Node], Node]

_CONTEXT = 2**20  # it has no limit of its own, and llama.cpp's converter writes this


class Mamba2(Decoder):
    name = "mamba2"
    model_types = {"mamba2": {"num_heads": 128, "n_groups": 8, "state_size": 128, "tie_word_embeddings": False}}
    embedding_source = "embeddings|embedding"

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.scan = selective_scan.SelectiveScan(self)

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        config.choice("hidden_act", ["silu", "swish"])
        width = config.integer("hidden_size")
        return {
            "vocab_size": config.integer("vocab_size"),
            "context_length": _CONTEXT,
            "block_count": configs.layer_count(config),
            "embedding_length": width,
            "feed_forward_length": 0,
            "attention.head_count": 0,
            RMS_EPS: config.number("layer_norm_epsilon", 1e-5, low=0, high=1),
            **selective_scan.from_config(
                config, heads="num_heads", inner_size=config.integer("expand", 2) * width, groups="n_groups",
                state="state_size", taps="conv_kernel",
            ),
        }  # fmt: skip

    @classmethod
    def plain_name(cls, name: str) -> str:
        return name.removeprefix("backbone.")

    def mixer(self, layer: int) -> tuple[Mixer, list[Weight]]:
        """What the layer adds to the residual stream, and the weights of that."""
        return self.scan, self.scan.weights("mixer")

    def weights(self) -> list[Weight]:
        return [*super().weights(), Weight("output_norm", "norm_f", (self.width,))]

    def layer_weights(self, layer: int) -> list[Weight]:
        return [Weight("attn_norm", "norm", (self.width,)), *self.mixer(layer)[1]]

    def hidden(self, g: Graph, w: Weights) -> Node:
        x = g.embed(w.token_embd.weight)
        for block in g.layers(w.blocks):
            x = x + self.mixer(block.layer)[0](g, block, g.rms_norm(x, block.attn_norm, self.eps))
        return g.rms_norm(x, w.output_norm, self.eps)
