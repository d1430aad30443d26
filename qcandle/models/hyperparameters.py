"""A model's sizes and settings, from its GGUF metadata."""

from dataclasses import dataclass

import numpy as np

from qcandle.models.config_reader import LARGEST, ConfigReader

MOST = 4096
"""Layers, experts, or values in a head. Lists of this length are made before any tensor confirms it."""


@dataclass(frozen=True)
class Hyperparameters:
    vocabulary: int
    context: int
    layers: int
    width: int
    hidden: int  # of the feed-forward network, or of each expert
    heads: int
    kv_heads: int
    head_size: int
    rotated: int  # values of each head that RoPE turns
    fused_qkv: bool  # stored as one matrix, in a family that usually has three
    norm_eps: float
    windows: list[int | None]  # of each layer
    attention_scale: float | None
    attention_cap: float
    logit_cap: float
    experts: int
    experts_used: int
    normalize_experts: bool

    @property
    def q_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @staticmethod
    def read(settings: ConfigReader) -> "Hyperparameters":
        layers = settings.integer("block_count", high=MOST)
        width, heads = settings.integer("embedding_length"), settings.integer("attention.head_count")
        kv_heads = settings.integer("attention.head_count_kv", heads)
        if heads % kv_heads:
            raise settings.error(f"{heads} attention heads cannot share {kv_heads} key and value heads")
        head_size = settings.integer("attention.key_length", width // heads, high=MOST)
        settings.choice("attention.value_length", [head_size])
        settings.choice("attention.causal", [True])
        experts = settings.integer("expert_count", 0, low=0, high=MOST)
        hidden = "expert_feed_forward_length"
        eps = "attention.layer_norm_epsilon"
        window = settings.integer("attention.sliding_window", 0, low=0, high=2**64)
        sliding = layer_pattern(settings, "attention.sliding_window_pattern", layers)
        return Hyperparameters(
            vocabulary=settings.integer("vocab_size"),
            context=min(settings.integer("context_length", high=2**64), LARGEST),
            layers=layers,
            width=width,
            hidden=settings.integer(hidden if experts and hidden in settings else "feed_forward_length"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            rotated=settings.integer("rope.dimension_count", head_size, high=head_size),
            fused_qkv=settings.flag("fused_qkv", False),
            norm_eps=settings.number(eps if eps in settings else "attention.layer_norm_rms_epsilon", low=0, high=1),
            windows=[window if window and slides else None for slides in sliding],
            attention_scale=_optional(settings, "attention.scale") or None,
            attention_cap=_optional(settings, "attn_logit_softcapping"),
            logit_cap=_optional(settings, "final_logit_softcapping"),
            experts=experts,
            experts_used=settings.integer("expert_used_count", high=experts) if experts else 0,
            normalize_experts=settings.flag("expert_weights_norm", True),
        )


def _optional(settings: ConfigReader, key: str) -> float:
    """A positive number, or 0 for none."""
    return settings.number(key, 0, low=0) and settings.number(key)


def periodic(period: int, layers: int) -> list[bool]:
    """True for all but every `period`th layer; a period of 0 excepts none."""
    return [not period or (layer + 1) % period > 0 for layer in range(layers)]


def layer_pattern(settings: ConfigReader, key: str, layers: int) -> list[bool]:
    """GGUF gives a flag for each layer, or a period."""
    if isinstance(settings.values.get(key), list | np.ndarray):
        return [bool(flag) for flag in settings.choices(key, layers, [True, False])]
    return periodic(settings.integer(key, 0, low=0), layers)
