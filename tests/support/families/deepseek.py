"""DeepSeek V2 and V3 and GLM-4.7-Flash. No two of a head's sizes are equal, so that none can pass for another."""

import numpy as np

from tests.support.switches import Variant, changed, op, rope, setting, with_settings, without

LATENT = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24, "q_lora_rank": 96}
LATENT |= {"num_key_value_heads": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 64}
LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 3}


def yarn(strength):
    return rope("yarn", factor=8.0, original_max_position_embeddings=32, mscale=strength, mscale_all_dim=strength)


VARIANTS = {
    "deepseek-v2-lite": Variant(
        "deepseek_v2",
        # llama.cpp takes a model to have no query LoRA if it has 26 or 27 layers.
        LATENT | yarn(0.707) | {"q_lora_rank": None, "num_hidden_layers": 26, "first_k_dense_replace": 25},
        {
            "mscale": setting("rope.scaling.yarn_log_multiplier", 0.1),
            "raw weights": setting("expert_weights_norm", True),
        },
    ),
    "deepseek-v3": Variant(
        "deepseek_v3",
        LATENT | yarn(1.0) | {"n_group": 4, "topk_group": 2, "scoring_func": "sigmoid"},
        {
            "mscale": setting("rope.scaling.yarn_log_multiplier"),
            "YaRN": setting("rope.scaling.factor"),
            "RoPE": op("attention", with_settings(rope=None)),
            "query norm": changed("attn_q_a_norm", np.ones_like),
            "latent norm": changed("attn_kv_a_norm", np.ones_like),
            "sigmoid": setting("expert_gating_func", 1),
            "groups": setting("expert_group_count"),
            "selection bias": without("exp_probs_b"),
            "normalized weights": setting("expert_weights_norm", False),
            "routed scale": setting("expert_weights_scale"),
            "shared expert": changed("down_shexp", np.zeros_like),
        },
    ),
    "glm-4.7-flash": Variant("glm4_moe_lite", LATENT | {"v_head_dim": 48, "scoring_func": "sigmoid"}, {}),
}
