"""RWKV in the forms that the Hub has. The `rwkv` package gives the logits of versions 5 to 7."""

import numpy as np

from tests.support import rwkv_oracle
from tests.support.switches import Variant, changed, op, untransformed, with_settings


def _published(version, switches, **settings):
    def save(folder):
        tensors = rwkv_oracle.as_fla() if version == 7 else rwkv_oracle.as_transformers(version)
        rwkv_oracle.save(folder, tensors, rwkv_oracle.CONFIGS[version])
        return rwkv_oracle.logits(version)

    return Variant(f"rwkv{version}", {}, switches, save=save, **settings)


def _zeroed(**features):
    return {feature.replace("_", " "): changed(pattern, np.zeros_like) for feature, pattern in features.items()}


_SHIFTS = _zeroed(token_shift="lerp_fused", channel_shift="channel_mix_lerp")
_BEFORE_7 = _SHIFTS | _zeroed(bonus="time_mix_first", decay=r"time_mix_decay\.", channel_gate="channel_mix_receptance")
_BEFORE_6 = _BEFORE_7 | {"share of the previous token": untransformed("lerp")}
_GROUP_NORM = {"group norm": changed(r"time_mix_ln\.weight", np.ones_like)}
_DELAYED = {"reading before the update": op("gated_linear_attention", with_settings(delayed=False))}

VARIANTS = {
    "rwkv4": Variant("rwkv", {"num_hidden_layers": 3, "rescale_every": 2}, _BEFORE_6, in_llama_cpp=False),
    "rwkv5": _published(5, _BEFORE_6 | _GROUP_NORM | _DELAYED, in_llama_cpp=False),
    "rwkv6": _published(
        6, _BEFORE_7 | _DELAYED | _zeroed(dynamic_shift="time_mix_w2", its_input="lerp_x", dynamic_decay="decay_w2")
    ),
    "rwkv7": _published(
        7,
        _SHIFTS
        | _GROUP_NORM
        | _zeroed(bonus="r_k", dynamic_decay="_w2", learning_rate="_a2", scaled_key="k_a", gate="_g1")
        | {
            "removal": op("gated_linear_attention", with_settings(removal=None)),
            "removed key": changed("k_k", np.ones_like),
            "first layer's values": changed("_v0", lambda bias: bias - 100),
        },
    ),
}
