"""The families that have Mamba-2 layers, and the rest of Granite.

A `published` one has the spellings of the Hub's configs, which llama.cpp's converter expects.
"""

import json
import re

import numpy as np

from qcandle.converter.checkpoint import from_checkpoint
from qcandle.models import nemotron_h
from qcandle.program.functions import relu
from tests.support import tiny
from tests.support.switches import Variant, changed, op, setting, untransformed, with_settings, without

_OLD_KINDS = {"linear_attention": "mamba", "full_attention": "attention"}


def _as_on_the_hub(config):
    if "time_step_limit" in config:
        config["time_step_limit"] = [0.0, float("inf")]
    if "layer_types" in config:
        config["layer_types"] = [_OLD_KINDS[kind] for kind in config["layer_types"]]
    if kinds := config.pop("layers_block_type", None):
        pattern = "".join({"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}[k] for k in kinds)
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        if "E" not in pattern:
            config["attention_head_dim"] = config.pop("head_dim")
            config = {key: value for key, value in config.items() if not re.search("expert|moe|_group$", key)}
    return config


def published(model_type, config, switches, **options):
    def save(folder):
        logits = tiny.transformers_logits(tiny.tiny_checkpoint(folder, model_type, **config))
        path = folder / "config.json"
        path.write_text(json.dumps(_as_on_the_hub(json.loads(path.read_text()))))
        return logits

    return Variant(model_type, config, switches, save=save, **options)


def _plain_relu(folder, patch):
    patch.setattr(nemotron_h, "squared_relu", relu)
    return from_checkpoint(folder)


_SCAN = {
    "decay": changed("ssm_a$", np.zeros_like),
    "time step's bias": changed("ssm_dt", np.zeros_like),
    "skip connection": changed("ssm_d$", np.zeros_like),
    "convolution": changed("conv1d.weight", lambda taps: taps * [0, 1, 1, 1]),
    "convolution's bias": without("conv1d.bias"),
    "gated norm": changed("ssm_norm", np.ones_like),
}
_GROUPS = {
    "grouped heads": op("linear_attention", with_settings(tiled=True)),
    "grouped norm": op("rms_norm", lambda norm, g, x, weight, eps: norm(g, x, np.resize(weight, x.width), eps)),
}
_SQUARED = {"squared ReLU": _plain_relu}
_SCALES = {key: setting(key) for key in ("embedding_scale", "attention.scale", "residual_scale", "logit_scale")}
_ROUTING = {"routing": setting("expert_used_count", 4), "expert order": changed("gate_inp", np.flipud)}
_SHARED = {"shared expert": changed("down_shexp", np.zeros_like)}

_MAMBA2 = {"intermediate_size": 256, "num_heads": 8, "head_dim": 32, "n_groups": 4, "state_size": 16, "chunk_size": 32}
_NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 32}
_NEMOTRON |= {"head_dim": 32, "num_hidden_layers": 5, "hybrid_override_pattern": "M-M*-"}
_NEMOTRON_MOE = _NEMOTRON | {"hybrid_override_pattern": "MEM*E", "n_routed_experts": 6, "routed_scaling_factor": 2.5}
_NEMOTRON_MOE |= {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 96}
_GRANITE = {"embedding_multiplier": 6.0, "attention_multiplier": 0.4, "residual_multiplier": 0.4, "logits_scaling": 3.0}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
_HYBRID = _GRANITE | {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32, "tie_word_embeddings": True}
_HYBRID |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_HYBRID |= {"position_embedding_type": "nope", "shared_intermediate_size": 192}
_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}

VARIANTS = {
    "mamba2": Variant("mamba2", _MAMBA2, _SCAN | _GROUPS),
    "nemotron-h": published("nemotron_h", _NEMOTRON, _SQUARED | _GROUPS),
    "nemotron-h-moe": published(
        "nemotron_h",
        _NEMOTRON_MOE,
        _SQUARED
        | _ROUTING
        | _SHARED
        | {"selection bias": changed("exp_probs_b", np.zeros_like), "sigmoid": setting("expert_gating_func", 1)}
        | {"weights' scale": setting("expert_weights_scale"), "normalizing": setting("expert_weights_norm", False)},
    ),
    "granite": Variant("granite", _GRANITE, _SCALES | {"interleaving": untransformed("attn_[qk]")}),
    "granite-moe": Variant("granitemoe", _GRANITE | _EXPERTS, _ROUTING),
    "granite-4": published(
        "granitemoehybrid",
        _HYBRID | _DENSE | {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"},
        {"RoPE": setting("rope.scaling.finetuned", False)},
    ),
    "granite-4-h": published(
        "granitemoehybrid", _HYBRID | _DENSE, _SCALES | {"no RoPE": setting("rope.scaling.finetuned", True)}
    ),
    "granite-4-h-moe": published("granitemoehybrid", _HYBRID | _EXPERTS, _ROUTING | _SHARED),
}
