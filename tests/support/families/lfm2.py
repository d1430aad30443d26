"""LFM2 and its mixture of experts."""

import numpy as np

from tests.support.switches import Variant, changed, op, setting

_LAYERS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_MOE = _LAYERS | {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}

VARIANTS = {
    "lfm2": Variant(
        "lfm2",
        _LAYERS | {"block_ffn_dim_multiplier": 1.1, "block_multiple_of": 32},
        {
            "convolution": op("convolution", lambda method, g, x, weight: x),
            "first tap": changed("shortconv.conv", lambda taps: taps * [0, 1, 1]),
            "order of the gates": changed("in_proj", lambda w: np.roll(w, 128, 0)),
            "QK norm": changed("attn_[qk]_norm", np.ones_like),
            "last norm": changed("token_embd_norm", np.ones_like),
        },
    ),
    "lfm2-moe": Variant(
        "lfm2_moe",
        _MOE,
        {
            "sigmoid": setting("expert_gating_func", 1),
            "selection bias": changed("exp_probs_b", np.zeros_like),
            "normalized weights": setting("expert_weights_norm", False),
        },
    ),
    "lfm2-moe-scaled": Variant(
        "lfm2_moe",
        _MOE | {"routed_scaling_factor": 2.0, "norm_topk_prob": False},
        {"scale": setting("expert_weights_scale"), "raw weights": setting("expert_weights_norm")},
        {"expert_weights_scale": 1.0, "expert_weights_norm": True},
    ),
}
