"""nomic-embed-text v1 and v1.5: BERT with RoPE in place of learned positions, SwiGLU, and no biases."""

from typing import Any

from qcandle.models import configs, rope
from qcandle.models.architecture import Weight
from qcandle.models.bert import Bert, encoder_settings
from qcandle.models.config_reader import ConfigReader
from qcandle.models.feed_forward import FeedForward, Sources

_OLDER_NAMES = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
    "partial_rotary_factor": "rotary_emb_fraction",
    "hidden_act": "activation_function",
}


class NomicBert(Bert):
    name = "nomic-bert"
    model_types = {"nomic_bert": {}}
    defaults = {"rope.freq_base": 1000.0}
    layer_source, learned_positions, pairing = "encoder.layers.{}", False, "halves"
    norm_sources = ("emb_ln", "norm1", "norm2")

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.feed_forward = FeedForward(self, sources=Sources("mlp", gate="fc12", up="fc11", down="fc2"))

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        """The context is the trained one. Beyond it the original code rescales RoPE by each text's length."""
        trained = config.integer("max_trained_positions", config.integer("max_position_embeddings", 2048))
        config = configs.renamed(config, **_OLDER_NAMES).with_defaults({"rope_theta": 1000.0})
        config = ConfigReader(config.source, {**config.values, "max_position_embeddings": trained})
        config.choice("hidden_act", ["swiglu", "silu"])
        for feature in ("prenorm", "rotary_emb_interleaved", "rotary_emb_scale_base", "moe_every_n_layers"):
            config.choice(feature, [False])
        settings = encoder_settings(config)
        return settings | rope.from_config(config, settings["attention.key_length"])

    def weights(self) -> list[Weight]:
        return [*super().weights(), *rope.weights(self.attention.rotary)]

    def layer_weights(self, layer: int) -> list[Weight]:
        output = Weight("attn_output", "attn.out_proj", (self.width, self.attention.q_width))
        return [self.attention.fused_qkv("attn.Wqkv"), output, *self.feed_forward.weights(None), *self.norms()[1:]]
