"""GLM-4.5, with the QK norm of the large model, and without as in Air."""

import numpy as np

from tests.support.switches import Variant, changed, rope, setting, without

AIR = {"head_dim": 32, "attention_bias": True, "moe_intermediate_size": 64, "routed_scaling_factor": 2.5}
AIR |= {"n_routed_experts": 6, "num_experts_per_tok": 2} | rope("default", partial_rotary_factor=0.5)

VARIANTS = {
    "glm-4.5": Variant(
        "glm4_moe",
        AIR | {"use_qk_norm": True},
        {
            "QK norm": without("attn_[qk]_norm"),
            "partial RoPE": setting("rope.dimension_count"),
            "sigmoid": setting("expert_gating_func", 1),
            "selection bias": changed("exp_probs_b", np.zeros_like),
            "shared expert": changed("down_shexp", np.zeros_like),
        },
    ),
    "glm-4.5-air": Variant("glm4_moe", AIR, {"QKV bias": without("attn_[qkv].bias")}),
}
