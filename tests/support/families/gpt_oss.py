"""gpt-oss with experts in floats. Its weights are scaled so that the sinks, the biases and the clamps all matter."""

import numpy as np

from tests.support import tiny
from tests.support.switches import Variant, changed, op, rope, setting, with_settings

CONFIG = {"head_dim": 32, "num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 24}
CONFIG |= rope("yarn", factor=8.0, original_max_position_embeddings=32, truncate=False)
_SCALES = {"gate_up_proj": 8, "gate_up_proj_bias": 20, "down_proj": 0.1, "down_proj_bias": 4, "sinks": 8}


def transformer():
    model = tiny.tiny_transformer("gpt_oss", **CONFIG)
    for name, parameter in model.named_parameters():
        parameter.data *= _SCALES.get(name.rpartition(".")[2], 1)
    return model


def _save(folder):
    (model := transformer()).save_pretrained(folder)
    return tiny.transformers_logits(model)


VARIANTS = {
    "gpt-oss": Variant(
        "gpt_oss",
        CONFIG,
        {
            "sinks": op("attention", with_settings(sinks=None)),
            "window": setting("attention.sliding_window"),
            "full layers": setting("attention.sliding_window_pattern", 0),
            "untruncated YaRN": setting("rope.scaling.yarn_truncate", True),
            "clamp": setting("swiglu_limit", 1000.0),
            "alpha": setting("swiglu_alpha", 1.0),
        }
        | {
            f"bias of {name}": changed(f"{name}.bias", np.zeros_like)
            for name in ("inp", "gate_exps", "up_exps", "down_exps")
        },
        {"rope.scaling.yarn_truncate": True},
        save=_save,
    )
}
