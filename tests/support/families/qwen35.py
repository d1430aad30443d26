"""Qwen3.5, with more value heads than key heads since the converter reorders them."""

import numpy as np

from tests.support.switches import Variant, changed, op, rope, setting, untransformed, with_settings

_DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
_QWEN35 = _DELTA_NET | {"linear_num_value_heads": 6, "head_dim": 64, "num_hidden_layers": 4}
_QWEN35 |= rope("default", partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True)


VARIANTS = {
    "qwen3.5": Variant(
        "qwen3_5",
        _QWEN35,
        {f"order of {name}": untransformed(name) for name in ("qkv", "attn_gate", "beta", "alpha", "conv1d", "ssm_out")}
        | {
            "norm offset": untransformed("norm"),
            "tiled heads": op("linear_attention", with_settings(tiled=False)),
            "delta rule": op("linear_attention", with_settings(beta=None)),
            "decay": changed("ssm_a$", np.zeros_like),
            "decay's bias": changed("ssm_dt", np.zeros_like),
            "convolution": changed("conv1d", lambda taps: taps * [0, 1, 1, 1]),
            "gated norm": changed("ssm_norm", np.ones_like),
            "attention's gate": changed("attn_q.w", lambda w: w * (np.arange(len(w)) // 64 % 2 == 0)[:, None]),
            "partial RoPE": setting("rope.dimension_count"),
        },
    ),
    "qwen3.5-text": Variant(
        "qwen3_5_text",
        _QWEN35 | {"linear_num_value_heads": 2, "layer_types": ["full_attention", "linear_attention"] * 2},
        {"QK norm": changed("attn_[qk]_norm", np.ones_like)},
    ),
}
