"""Gemma 4. Its global layers have larger heads than its local ones, and may use their keys as values.

In the small models the later layers read the caches of earlier ones, and every layer has an embedding of its own.
The 26B model has experts beside each dense network.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from qcandle.models import configs, per_layer_embeddings, rope
from qcandle.models.architecture import Architecture, Weight, Weights
from qcandle.models.attention import PATTERN, Attention
from qcandle.models.config_reader import MOST, ConfigReader, periodic
from qcandle.models.decoder import Decoder
from qcandle.models.feed_forward import Experts, FeedForward, Sources
from qcandle.models.gemma import geglu
from qcandle.models.per_layer_embeddings import PerLayerEmbeddings
from qcandle.program.functions import fma, soft_cap
from qcandle.program.graph import Graph
from qcandle.program.node import Node

_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_COMMON = {"vocab_size": 262144, "num_key_value_heads": 4, "head_dim": 256, "rope_parameters": _ROPE}
_CONFIG = _COMMON | {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256}
_UNIFIED = _COMMON | {"max_position_embeddings": 262144, "sliding_window": 1024}
_UNIFIED |= {"use_bidirectional_attention": "vision"}
_SHARED, _K_EQ_V = "attention.shared_kv_layers", "attention.k_eq_v"
_BIDIRECTIONAL = "attention.bidirectional_in_images"  # in which layers: none, local or all
_BIDIRECTIONAL_BY_WIDTH = {1536: "none", 2560: "none", 3840: "all"}  # for llama.cpp's files, which do not say
_IMAGE_TOKENS = 280
_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_EXPERT_NORMS = {
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


class _Attention(Attention):
    """That of the local layers, or of the global ones. Those from `first_reader` on make no keys and values."""

    def __init__(self, model: Architecture, local: bool, first_reader: int) -> None:
        super().__init__(model, "halves", local=local)
        writers = [layer for layer in range(first_reader) if self.present[layer]]
        if not writers:
            raise model.settings.error(f"{_SHARED} leaves the {'local' if local else 'global'} layers with no cache")
        self._last_writer, self._may_lack_v = writers[-1], not local and model.settings.flag(_K_EQ_V, True)

    def layer_weights(self, layer: int) -> list[Weight]:
        """Some files keep the matrices that the readers do not use."""
        optional = ["attn_k", "attn_v", "attn_k_norm"] if layer > self._last_writer else ["attn_v"] * self._may_lack_v
        return [replace(row, optional=row.name in optional) for row in (*self.weights(), *self.head_norms())]

    def __call__(self, g: Graph, block: Weights, x: Node) -> Node:
        k = v = None
        if block.layer > self._last_writer:
            q, block.cache = g.linear(x, block.attn_q), block.model.blocks[self._last_writer].cache
        else:
            q, *made = g.linears(x, *filter(None, (block.attn_q, block.attn_k, block.attn_v)))
            k, block.cache = g.rms_norm(made[0], block.attn_k_norm, self._eps), self.cache(block)
            v = g.rms_norm(made[-1], np.ones(self.head_size, np.float32), self._eps)
        q = g.rms_norm(q, block.attn_q_norm, self._eps)
        return g.linear(self.attend(g, block, q, k, v, block.cache), block.attn_output)


def _global_heads(config: ConfigReader, sliding: list[bool]) -> tuple[int, int]:
    """Their size, and the number for keys and values. transformers saves what differs for each layer."""
    size, count = config.integer("head_dim"), config.integer("num_key_value_heads")
    if "per_layer_config" not in config:
        own = config.integer("num_global_key_value_heads", count) if config.flag("attention_k_eq_v", False) else count
        return config.integer("global_head_dim", 512, high=MOST), own
    layers, first = config.section("per_layer_config"), str(sliding.index(False))
    own_config = layers.section(next((key for key in layers.values if key.lstrip("0") == first.lstrip("0")), first))
    return own_config.integer("head_dim", size, high=MOST), own_config.integer("num_key_value_heads", count)


class Gemma4(Decoder):
    name = "gemma4"
    model_types = {
        "gemma4": _CONFIG,
        "gemma4_text": _CONFIG,
        "gemma4_unified": _UNIFIED,
        "gemma4_unified_text": _UNIFIED,
    }
    defaults = {"attention.scale": 1.0, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, PATTERN: 6}
    ignored = r"(audio_tower|embed_audio|embed_vision|vision_embedder)\..*"

    def __init__(self, settings: ConfigReader) -> None:
        super().__init__(settings)
        settings.integer("attention.sliding_window")  # the local layers cannot do without
        self.local = settings.layer_flags(PATTERN, self.stored_layers)
        first_reader = self.layers - settings.integer(_SHARED, 0, 0, self.layers - 1)
        self.attentions = {local: _Attention(self, local, first_reader) for local in set(self.local)}
        bidirectional = settings.text(_BIDIRECTIONAL, _BIDIRECTIONAL_BY_WIDTH.get(self.width, "local"))
        for local, attention in self.attentions.items():
            attention.lookahead = _IMAGE_TOKENS if bidirectional == "all" or (local and bidirectional == "local") else 0
        sizes = settings.layer_integers("feed_forward_length", self.stored_layers)
        self.feed_forwards = [FeedForward(self, geglu, hidden=size) for size in sizes]
        has_experts, has_embeddings = (settings.integer(k, 0, 0) for k in ("expert_count", per_layer_embeddings.SIZE))
        self.experts = Experts(self, geglu, sources=Sources("", router="router.proj")) if has_experts else None
        self.per_layer = PerLayerEmbeddings(self) if has_embeddings else None
        self.logit_cap = settings.positive("final_logit_softcapping")

    @classmethod
    def from_config(cls, config: ConfigReader) -> dict[str, Any]:
        config.choice("hidden_activation", configs.GELU)
        bidirectional = "all" if "unified" in config.text("model_type") else "local"
        if not config.choice("use_bidirectional_attention", [False, "vision"]):
            bidirectional = "none"
        settings = configs.rotary_decoder(config)
        layers, local_size = settings["block_count"], settings["attention.key_length"]
        settings |= configs.window(config, periodic(6, layers))
        sliding = [*settings.get(PATTERN, [True] * layers)[:-1], False]  # transformers makes the last layer global
        size, kv_heads = _global_heads(config, sliding)
        local = config.section("rope_parameters").section("sliding_attention")
        local.choice("rope_type", ["default"])
        shared, inner = config.integer("num_kv_shared_layers", 0, 0, layers - 1), settings["feed_forward_length"]
        if shared and config.flag("use_double_wide_mlp", False):
            settings["feed_forward_length"] = np.repeat([inner, 2 * inner], [layers - shared, shared]).astype(np.uint32)
        if kv_heads != (local_heads := settings["attention.head_count_kv"]):
            settings["attention.head_count_kv"] = np.where(sliding, local_heads, kv_heads).astype(np.uint32)
        if config.flag("enable_moe_block", False):
            config = configs.renamed(
                config, num_experts_per_tok="top_k_experts", moe_intermediate_size="expert_intermediate_size"
            )
            settings |= configs.experts(config) | {
                "expert_feed_forward_length": config.integer("moe_intermediate_size")
            }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            settings |= {key: size, f"{key}_swa": local_size}
        return {
            **settings,
            **rope.from_config(config, size),
            "rope.freq_base_swa": local.number("rope_theta", 1e4),
            PATTERN: np.array(sliding),
            _SHARED: shared,
            _BIDIRECTIONAL: bidirectional,
            _K_EQ_V: config.flag("attention_k_eq_v", False),
            per_layer_embeddings.SIZE: config.integer("hidden_size_per_layer_input", 0, low=0),
            "final_logit_softcapping": config.number("final_logit_softcapping", 0, low=0),
        }

    def weights(self) -> list[Weight]:
        rows = [*super().weights(), Weight("output_norm", "norm", (self.width,))]
        rows += rope.weights(self.attentions[False].rotary if False in self.attentions else None)
        return rows + (self.per_layer.weights() if self.per_layer else [])

    def layer_weights(self, layer: int) -> list[Weight]:
        norms = _NORMS | (_EXPERT_NORMS if self.experts else {})
        rows = [Weight(name, source, (self.width,)) for name, source in norms.items()]
        rows += self.attentions[self.local[layer]].layer_weights(layer) + self.feed_forwards[layer].weights()
        if self.experts:
            rows += self.experts.weights()
            rows.append(Weight("ffn_gate_inp.scale", "router.scale", (self.width,), exact=True))
            rows.append(Weight("ffn_down_exps.scale", "router.per_expert_scale", (self.experts.count,), exact=True))
        rows += self.per_layer.layer_weights() if self.per_layer else []
        return [*rows, Weight("layer_output_scale.weight", "layer_scalar", (1,), optional=True, exact=True)]

    def hidden(self, g: Graph, w: Weights) -> Node:
        x = g.embed(w.token_embd.weight, scale=self.width**0.5)
        inputs = self.per_layer.inputs(g, w, x) if self.per_layer else []
        for block in g.layers(w.blocks):
            h = self.attentions[self.local[block.layer]](g, block, g.rms_norm(x, block.attn_norm, self.eps))
            x = x + g.rms_norm(h, block.post_attention_norm, self.eps)
            h = g.rms_norm(self._feed_forward(g, block, x), block.post_ffw_norm, self.eps)
            if self.per_layer:
                x = x + h
                h = self.per_layer(g, block, x, inputs[block.layer])
            scale = block.layer_output_scale_weight
            x = x + h if scale is None else fma(x, scale, h * scale)  # one op
        return g.rms_norm(x, w.output_norm, self.eps)

    def _feed_forward(self, g: Graph, block: Weights, x: Node) -> Node:
        dense = self.feed_forwards[block.layer](g, block, g.rms_norm(x, block.ffn_norm, self.eps))
        if not self.experts:
            return dense
        scores = g.linear(g.rms_norm(x, block.ffn_gate_inp_scale * self.width**-0.5, self.eps), block.ffn_gate_inp)
        h = self.experts.mix(g, block, g.rms_norm(x, block.pre_ffw_norm_2, self.eps), scores, block.ffn_down_exps_scale)
        return g.rms_norm(dense, block.post_ffw_norm_1, self.eps) + g.rms_norm(h, block.post_ffw_norm_2, self.eps)

    def logits(self, g: Graph, w: Weights, x: Node) -> Node:
        return soft_cap(super().logits(g, w, x), self.logit_cap)
