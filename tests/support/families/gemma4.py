"""Gemma 4: the small layout inside its multimodal wrapper, the large one with experts, and the unified one."""

import functools
import json

import numpy as np

from tests.support import tiny
from tests.support.switches import Variant, changed, op, setting, without

_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
}
_COMMON = {"head_dim": 32, "global_head_dim": 64, "sliding_window": 24, "rope_parameters": _ROPE}
_COMMON |= {"num_hidden_layers": 3, "final_logit_softcapping": 3.0}
_SMALL = _COMMON | {"num_hidden_layers": 7, "num_kv_shared_layers": 3, "use_double_wide_mlp": True}
_SMALL |= {"layer_types": [f"{kind}_attention" for kind in ("sliding", "full") * 3 + ("full",)]}
_SMALL |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 256}
_UNIFIED = _COMMON | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_LARGE = _UNIFIED | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
_LARGE |= {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}


def _model(model_type, config):
    """Its norms are not stored less one. That of the queries stays small, since nothing else scales the scores."""
    model = tiny.tiny_transformer(model_type, **config)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and "q_norm" not in name:
            tensor += -0.3 if "layer_scalar" in name else 1
    return model


def _saved(model_type, config, folder):
    model = _model(model_type, config)
    model.save_pretrained(folder)
    return tiny.transformers_logits(model)


def _published(model_type, config, folder):
    """In a wrapper, with the Hub's keys for the global heads, and with the matrices that no layer uses."""
    import safetensors.torch
    import torch

    model = _model(f"{model_type}_text", config)
    tensors = {name.replace("model.", "model.language_model."): t for name, t in model.state_dict().items()}
    del tensors["lm_head.weight"]
    for layer in range(4, 4 + config.get("num_kv_shared_layers", 0)):
        for name in ("k_proj", "v_proj", "k_norm"):
            form = f"model.language_model.layers.{{}}.self_attn.{name}.weight"
            tensors[form.format(layer)] = torch.ones_like(tensors[form.format(int(layer > 4))])
    others = ["vision_embedder.pos_embedding", "embed_audio.embedding_projection.weight"]
    if model_type == "gemma4":
        others = ["vision_tower.std_bias", "audio_tower.output_proj.bias", "embed_vision.embedding_projection.weight"]
    folder.mkdir()
    safetensors.torch.save_file(tensors | {f"model.{n}": torch.ones(2) for n in others}, folder / "model.safetensors")
    text = {key: value for key, value in model.config.to_dict().items() if key != "per_layer_config"} | config
    kind = type(model).__name__.replace("CausalLM", "ConditionalGeneration")
    (folder / "config.json").write_text(
        json.dumps({"model_type": model_type, "architectures": [kind], "text_config": text})
    )
    return tiny.transformers_logits(model)


def _unnormalized_values(rms_norm, g, x, weight, eps):
    return x if (weight == 1).all() else rms_norm(g, x, weight, eps)


VARIANTS = {
    "gemma4": Variant(
        "gemma4",
        _SMALL,
        {
            "window": setting("attention.sliding_window", 1000),
            "scale": setting("attention.scale", 32**-0.5),
            "local base": setting("rope.freq_base_swa", 1000.0),
            "proportional RoPE": without("rope_freqs"),
            "shared caches": setting("attention.shared_kv_layers", 0),
            "norm of values": op("rms_norm", _unnormalized_values),
            "per-layer table": changed("per_layer_token_embd", np.zeros_like),
            "per-layer projection": changed("per_layer_model_proj", np.zeros_like),
            "layer scale": without("layer_output_scale"),
            "soft cap": setting("final_logit_softcapping", 0),
        },
        save=functools.partial(_published, "gemma4", _SMALL),
    ),
    "gemma4-text": Variant("gemma4_text", _SMALL, {}, save=functools.partial(_saved, "gemma4_text", _SMALL)),
    "gemma4-experts": Variant(
        "gemma4_text",
        _LARGE,
        {
            "router's scale": changed("ffn_gate_inp.scale", np.ones_like),
            "experts' scales": changed("ffn_down_exps.scale", np.ones_like),
            "experts' norm": changed("pre_ffw_norm_2", np.ones_like),
            "dense network": changed("post_ffw_norm_1", np.zeros_like),
        },
        save=functools.partial(_saved, "gemma4_text", _LARGE),
    ),
    "gemma4-unified": Variant(
        "gemma4_unified", _UNIFIED, {}, save=functools.partial(_published, "gemma4_unified", _UNIFIED)
    ),
}
