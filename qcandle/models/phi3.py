"""Phi-3 and Phi-4 are Llama with fused matrices."""

from typing import Any

from qcandle.models import configs
from qcandle.models.architecture import Weight
from qcandle.models.config_reader import ConfigReader
from qcandle.models.feed_forward import FeedForward
from qcandle.models.llama import Llama


class Phi3(Llama):
    name = "phi3"
    model_types = {"phi3": {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}}
    pairing = "halves"

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.feed_forward = FeedForward(self)

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        return configs.swiglu_decoder(config) | configs.window(config)

    def layer_weights(self, layer: int) -> list[Weight]:
        hidden = self.feed_forward.hidden
        return [
            *self.norms(),
            self.attention.fused_qkv("self_attn.qkv_proj"),
            Weight("attn_output", "self_attn.o_proj", (self.width, self.attention.q_width)),
            Weight(
                "ffn_up", "mlp.gate_up_proj", (2 * hidden, self.width), parts={"ffn_gate": hidden, "ffn_up": hidden}
            ),
            Weight("ffn_down", "mlp.down_proj", (self.width, hidden)),
        ]
