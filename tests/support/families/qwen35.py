"""Qwen3.5, Qwen3-Next and Qwen2-MoE. There are more value heads than key heads since the converter reorders them."""

import json

import numpy as np

from tests.support import tiny
from tests.support.switches import Variant, changed, op, rope, setting, untransformed, with_settings

_DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
_QWEN35 = _DELTA_NET | {"linear_num_value_heads": 6, "head_dim": 64, "num_hidden_layers": 4}
_QWEN35 |= rope("default", partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True)
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 80,
}
_MOE = _QWEN35 | _EXPERTS | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_SHARED_EXPERT = {
    "shared expert": changed("down_shexp", np.zeros_like),
    "shared expert's gate": changed("gate_inp_shexp", np.zeros_like),
}


def _as_published(folder):
    """With the experts fused, a layer for multi-token prediction, and no size for a dense network."""
    from safetensors.torch import save_file

    model = tiny.tiny_checkpoint(folder, "qwen3_5_moe", **_MOE, mtp_num_hidden_layers=1)
    tensors, last = model.state_dict(), "model.language_model.layers.1."
    tensors |= {name.replace(last, "mtp.layers.0."): t.clone() for name, t in tensors.items() if name.startswith(last)}
    norm = tensors[last + "input_layernorm.weight"]
    tensors |= {f"mtp.{name}.weight": norm.clone() for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    save_file(tensors | {"mtp.fc.weight": norm.new_ones(128, 256)}, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    del config["text_config"]["intermediate_size"]
    (folder / "config.json").write_text(json.dumps(config))
    return tiny.transformers_logits(model)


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
    "qwen3.5-moe": Variant(
        "qwen3_5_moe",
        _MOE,
        _SHARED_EXPERT | {"normalized weights": setting("expert_weights_norm", False)},
        save=_as_published,
    ),
    "qwen3.5-moe-text": Variant("qwen3_5_moe_text", _MOE, {}),
    "qwen3-next": Variant(
        "qwen3_next",
        _MOE | rope("default", partial_rotary_factor=0.25),
        _SHARED_EXPERT
        | {
            "order of qkv": untransformed("qkv"),
            "order of the gate": untransformed("attn_gate"),
            "order of beta and alpha": changed("ssm_ba", lambda w: w[np.r_[0:3, 6:9, 3:6, 9:12]]),
            "grouped heads": op("linear_attention", with_settings(tiled=True)),
            "norm offset": untransformed("norm"),
        },
    ),
    "qwen2-moe": Variant("qwen2_moe", _EXPERTS, _SHARED_EXPERT | {"raw weights": setting("expert_weights_norm", True)}),
}
