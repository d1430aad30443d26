"""Gemma is Llama with GELU and scaled embeddings. Gemma 2 and 3 add norms after each block, and local layers."""

from typing import Any

from qcandle.models import configs
from qcandle.models.architecture import Weight, Weights
from qcandle.models.config_reader import ConfigReader, periodic
from qcandle.models.feed_forward import FeedForward
from qcandle.models.llama import Llama
from qcandle.models.transforms import plus_one
from qcandle.program.functions import gelu_tanh, soft_cap
from qcandle.program.graph import Graph
from qcandle.program.node import Node

# The configs of the multimodal models leave out everything that equals these.
_CONFIG = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_IMAGE_TOKENS = 256
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3_CONFIG = _CONFIG | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}


def geglu(gate: Node, up: Node) -> Node:
    return gelu_tanh(gate) * up


def _from_config(config: ConfigReader) -> dict[str, Any]:
    config.choice("hidden_activation", configs.GELU)
    config.choice("use_bidirectional_attention", [False])
    return configs.rotary_decoder(config) | {
        "attention.scale": config.number("query_pre_attn_scalar") ** -0.5,
        "final_logit_softcapping": config.number("final_logit_softcapping", 0, low=0),
    }


class Gemma(Llama):
    name = "gemma"
    model_types = {"gemma": {"vocab_size": 256000, "max_position_embeddings": 8192, "head_dim": 256}}
    pairing, norm_transform = "halves", plus_one

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.feed_forward = FeedForward(self, geglu)

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        config.choice("hidden_act", configs.GELU)
        config.choice("use_bidirectional_attention", [False])
        return configs.rotary_decoder(config)

    def embed(self, g: Graph, w: Weights) -> Node:
        return g.embed(w.token_embd.weight, scale=self.width**0.5)


class Gemma2(Gemma):
    name = "gemma2"
    model_types = {"gemma2": _CONFIG | _CAPS | {"vocab_size": 256000, "max_position_embeddings": 8192}}
    defaults = _CAPS | {"attention.sliding_window": 4096, "attention.sliding_window_pattern": 2}
    layers_of_27b = 46

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.logit_cap = settings.positive("final_logit_softcapping")
        # llama.cpp's files state no attention scale. Only the 27B models' is unusual, and their depth gives them away.
        if not self.attention.scale and self.layers == self.layers_of_27b:
            self.attention.scale = max(self.width // self.attention.heads, 1) ** -0.5

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        cap = config.number("attn_logit_softcapping", 0, low=0)
        return _from_config(config) | configs.window(config, period=2) | {"attn_logit_softcapping": cap}

    def layer_weights(self, layer: int) -> list[Weight]:
        return [
            self.norm("attn_norm", "input_layernorm"),
            *self.attention.weights(),
            self.norm("post_attention_norm", "post_attention_layernorm"),
            self.norm("ffn_norm", "pre_feedforward_layernorm"),
            *self.feed_forward.weights(),
            self.norm("post_ffw_norm", "post_feedforward_layernorm"),
        ]

    def hidden(self, g: Graph, w: Weights) -> Node:
        x = self.embed(g, w)
        for block in g.layers(w.blocks):
            h = self.attention(g, block, g.rms_norm(x, block.attn_norm, self.eps))
            x = x + g.rms_norm(h, block.post_attention_norm, self.eps)
            h = self.feed_forward(g, block, g.rms_norm(x, block.ffn_norm, self.eps))
            x = x + g.rms_norm(h, block.post_ffw_norm, self.eps)
        return g.rms_norm(x, w.output_norm, self.eps)

    def logits(self, g: Graph, w: Weights, x: Node) -> Node:
        return soft_cap(super().logits(g, w, x), self.logit_cap)


class Gemma3(Gemma2):
    name = "gemma3"
    model_types = {"gemma3": _GEMMA3_CONFIG, "gemma3_text": _GEMMA3_CONFIG}
    defaults = {"attention.sliding_window_pattern": 6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
    layers_of_27b = 62

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        self.attention.lookahead = _IMAGE_TOKENS if self.causal else 0

    @classmethod
    def for_config(cls, config: ConfigReader) -> type["Gemma3"]:
        embeds = config.text("model_type") == "gemma3_text" and config.flag("use_bidirectional_attention", False)
        return GemmaEmbedding if embeds else cls

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        sliding = periodic(config.integer("sliding_window_pattern", 6), configs.layer_count(config))
        local = config.section("rope_parameters").section("sliding_attention")
        local.choice("rope_type", ["default"])
        base = local.number("rope_theta", config.number("rope_local_base_freq", 10000))
        return _from_config(config) | configs.window(config, sliding, period=6) | {"rope.freq_base_swa": base}

    def layer_weights(self, layer: int) -> list[Weight]:
        return [*super().layer_weights(layer), *self.attention.head_norms(plus_one)]


class GemmaEmbedding(Gemma3):
    """EmbeddingGemma is bidirectional. Its window lies half before a token and half after."""

    name = "gemma-embedding"
    programs = ("encoder",)
    model_types = {"gemma3_text": _GEMMA3_CONFIG}
    causal, layers_of_27b = False, 0

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        as_causal = ConfigReader(config.source, {**config.values, "use_bidirectional_attention": False})
        return super().from_config(as_causal) | {"attention.causal": False}
