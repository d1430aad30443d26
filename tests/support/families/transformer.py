"""The families whose every layer is plain attention and a feed-forward network."""

import numpy as np

from qcandle.program.node import Node
from tests.support.switches import Variant, causal, changed, op, rope, setting, untransformed, without


def _sequential(linear, g, x, layer):
    """Falcon's feed-forward network reads the stream after attention, and no longer the layer's input."""
    if layer.weight.rows == 4 * x.width:
        norm = next(recorded.norm for recorded in g._ops if recorded.outs == (x.value,))
        x = g.layer_norm(Node(x.width, x.store, g._ops[-1].outs[0]), norm.weight, norm.bias, norm.eps)
    return linear(g, x, layer)


def _longrope(pairs, **settings):
    short, long = np.linspace(1, 2, pairs).tolist(), np.linspace(1.5, 8, pairs).tolist()
    return {"original_max_position_embeddings": 32} | rope("longrope", short_factor=short, long_factor=long, **settings)


WINDOW = "attention.sliding_window"
_ORIGINAL = {"original_max_position_embeddings": 32, "factor": 8.0}
_WINDOW = {"window": setting(WINDOW, 0)}
_PATTERN = {"global layers": setting(f"{WINDOW}_pattern", 0)}
_SCALE = {"attention scale": setting("attention.scale")}
_SCALING = {"scaling": setting("rope.scaling.type", "none")}
_BIASES = {"biases": changed(r"attn_[qkv]+\.bias", np.zeros_like)}
_ROUTING = {"routing": setting("expert_used_count", 4), "expert order": changed("gate_inp", np.flipud)}
_QK_NORM = {"QK norm": op("rms_norm", lambda norm, g, x, w, eps: norm(g, x, w, eps) if len(w) == x.value.width else x)}
_LAYER_NORM = {"LayerNorm": op("layer_norm", lambda _, g, x, weight, bias, eps: g.rms_norm(x, weight, eps))}
_PARALLEL = {"parallel attention": op("linear", _sequential)}
_GEMMA = {
    "scaled embeddings": op("embed", lambda embed, g, table, scale: embed(g, table)),
    "norm offset": untransformed("norm"),
}
_LONGROPE = {
    "long factors": changed("factors_long", np.ones_like),
    "magnitude": setting("rope.scaling.attn_factor"),
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GEMMA_CONFIG = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24}
_THIN = {"hidden_size": 64, "intermediate_size": 32, "query_pre_attn_scalar": 8}
_GEMMA3_ROPE = {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }
}
VARIANTS = {
    "llama": Variant("llama", {}, {"interleaving": untransformed("attn_[qk]"), "output": without("^output.w")}),
    "llama-mha": Variant("llama", {"num_key_value_heads": 8}, {"RoPE": setting("attention.rope_pattern", 1)}),
    "llama-tied": Variant(
        "llama", {"tie_word_embeddings": True, **rope("default")}, {"base": setting("rope.freq_base")}
    ),
    "llama-biases": Variant(
        "llama", {"attention_bias": True, "mlp_bias": True}, _BIASES | {"MLP": without("ffn.*bias")}
    ),
    "llama-linear": Variant("llama", rope("linear", factor=4.0), _SCALING),
    "llama-3": Variant(
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
        {"scaling": without("rope_freqs")},
    ),
    "llama-yarn": Variant("llama", rope("yarn", **_ORIGINAL), {"ramp": setting("rope.scaling.type", "linear")}),
    "llama-yarn-tuned": Variant(
        "llama",
        rope("yarn", beta_fast=2.0, beta_slow=0.25, truncate=False, attention_factor=1.5, **_ORIGINAL),
        {key: setting(f"rope.scaling.{key}") for key in ("attn_factor", "yarn_beta_slow", "yarn_truncate")},
        {f"rope.scaling.yarn_{key}": None for key in ("beta_fast", "beta_slow", "truncate", "attn_factor")},
    ),
    "mistral": Variant(
        "mistral",
        {"sliding_window": 24, "head_dim": 32},
        _WINDOW | {"head size": setting("attention.scale", 16**-0.5), "edge": setting(WINDOW, 25)},
        {WINDOW: 0},
    ),
    "mixtral": Variant("mixtral", _EXPERTS, _ROUTING | {"normalizing": setting("expert_weights_norm", False)}),
    "qwen2": Variant("qwen2", {}, _BIASES),
    "qwen2.5-yarn": Variant("qwen2", {"tie_word_embeddings": True, **rope("yarn", **_ORIGINAL)}, _SCALING),
    "qwen2-window": Variant(
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
        _WINDOW | _PATTERN,
        {WINDOW: 0},
    ),
    "qwen3": Variant("qwen3", {"head_dim": 32}, _QK_NORM),
    "qwen3-moe": Variant(
        "qwen3_moe", _EXPERTS | {"moe_intermediate_size": 96, "norm_topk_prob": True}, _ROUTING | _QK_NORM
    ),
    "qwen3-moe-unnormalized": Variant(
        "qwen3_moe",
        _EXPERTS | {"moe_intermediate_size": 96, "norm_topk_prob": False},
        {"raw weights": setting("expert_weights_norm", True)},
        {"expert_weights_norm": True},
    ),
    "gemma1": Variant("gemma", {"head_dim": 32}, _GEMMA),
    "gemma2": Variant(
        "gemma2",
        _GEMMA_CONFIG | {"query_pre_attn_scalar": 12, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        _GEMMA
        | _WINDOW
        | _PATTERN
        | _SCALE
        | {key: setting(f"{key}_logit_softcapping", 0) for key in ("attn", "final")},
        {"attention.scale": None},
    ),
    "gemma2-27b": Variant(
        "gemma2", _GEMMA_CONFIG | _THIN | {"num_hidden_layers": 46}, {"scale": setting("attention.scale", 32**-0.5)}
    ),
    "gemma3": Variant(
        "gemma3_text",
        _GEMMA_CONFIG | _GEMMA3_ROPE | {"num_hidden_layers": 7},
        _GEMMA | _WINDOW | _PATTERN | _QK_NORM | _SCALING | {"local base": setting("rope.freq_base_swa")},
    ),
    "gemma3-multimodal": Variant("gemma3", _GEMMA_CONFIG | _GEMMA3_ROPE | {"num_hidden_layers": 6}, _WINDOW | _SCALING),
    "gemma3-27b": Variant(
        "gemma3_text",
        _GEMMA_CONFIG | _THIN | {"num_hidden_layers": 62},
        {"scale": setting("attention.scale", 32**-0.5)},
    ),
    "phi3": Variant(
        "phi3",
        {"sliding_window": 24},
        _WINDOW
        | {
            "gate first": changed("ffn_up", lambda w: np.roll(w, len(w) // 2, 0)),
            "QKV order": changed("qkv", np.flipud),
        },
        {WINDOW: 0},
    ),
    "phi3-longrope": Variant("phi3", _longrope(8), _LONGROPE),
    "phi4-partial": Variant(
        "phi3", rope("default", partial_rotary_factor=0.75), {"part": setting("rope.dimension_count")}
    ),
    "phi4-mini": Variant("phi3", {"tie_word_embeddings": True} | _longrope(6, partial_rotary_factor=0.75), _LONGROPE),
    "smollm3": Variant(
        "smollm3", {"num_hidden_layers": 5}, {"layers without RoPE": setting("attention.rope_pattern", 0)}
    ),
    "falcon-7b": Variant("falcon", {"num_kv_heads": 1}, _PARALLEL | _LAYER_NORM),
    "falcon-40b": Variant(
        "falcon",
        {"new_decoder_architecture": True, "num_kv_heads": 2},
        _PARALLEL | {"grouped rows": untransformed("attn_qkv"), "second norm": without("attn_norm_2")},
    ),
    "gpt2": Variant(
        "gpt2",
        {"n_ctx": 256},
        _LAYER_NORM
        | _BIASES
        | {"positions": changed("position", np.zeros_like), "transposing": changed("attn_output.w", np.transpose)},
    ),
    "bert": Variant(
        "bert",
        {"intermediate_size": 192},
        _LAYER_NORM
        | _BIASES
        | {key: changed(key, np.zeros_like) for key in ("position", "token_types")}
        | {"bidirectional": op("attention", causal)},
    ),
}
