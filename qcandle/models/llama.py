"""Llama 1 to 3, TinyLlama, SmolLM2, SmolVLM, Mistral and Mixtral, which GGUF all calls llama."""

from typing import Any, ClassVar

from qcandle.models import configs, rope
from qcandle.models.architecture import Weight, Weights
from qcandle.models.attention import Attention, Pairing
from qcandle.models.config_reader import ConfigReader
from qcandle.models.decoder import Decoder
from qcandle.models.feed_forward import Shared, dense_or_experts
from qcandle.models.transforms import Transform
from qcandle.program.graph import Graph
from qcandle.program.node import Node

_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_MIXTRAL = {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts": 8, "num_experts_per_tok": 2}


class Llama(Decoder):
    name = "llama"
    model_types = {
        "llama": {"max_position_embeddings": 2048},
        "mistral": _MISTRAL,
        "ministral": _MISTRAL,
        "mixtral": _MISTRAL | _MIXTRAL,
        "idefics3": {"max_position_embeddings": 2048},
        "smolvlm": {"max_position_embeddings": 2048},
    }
    pairing: ClassVar[Pairing] = "interleaved"
    causal: ClassVar[bool] = True
    norm_transform: ClassVar[Transform | None] = None
    shared_expert: ClassVar[Shared] = None

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.attention = Attention(self, self.pairing, causal=self.causal)
        self.feed_forward = dense_or_experts(self, shared=self.shared_expert)

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        kind = config.text("model_type")
        window = {} if kind == "llama" else configs.window(config)  # some Llama configs have one that nothing reads
        return configs.swiglu_decoder(config) | window | (configs.experts(config) if kind == "mixtral" else {})

    def norm(self, name: str, source: str) -> Weight:
        return Weight(name, source, (self.width,), type(self).norm_transform)

    def norms(self) -> list[Weight]:
        return [self.norm("attn_norm", "input_layernorm"), self.norm("ffn_norm", "post_attention_layernorm")]

    def weights(self) -> list[Weight]:
        return [*super().weights(), self.norm("output_norm", "norm"), *rope.weights(self.attention.rotary)]

    def default_context(self, w: Weights) -> int:
        return rope.default_context(self, w)

    def layer_weights(self, layer: int) -> list[Weight]:
        return [*self.norms(), *self.attention.weights(), *self.feed_forward.weights()]

    def embed(self, g: Graph, w: Weights) -> Node:
        return g.embed(w.token_embd.weight)

    def hidden(self, g: Graph, w: Weights) -> Node:
        x = self.embed(g, w)
        for block in g.layers(w.blocks):
            x = x + self.attention(g, block, g.rms_norm(x, block.attn_norm, self.eps))
            x = x + self.feed_forward(g, block, g.rms_norm(x, block.ffn_norm, self.eps))
        return g.rms_norm(x, w.output_norm, self.eps)
