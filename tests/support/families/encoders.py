"""The bidirectional families, apart from BERT itself."""

import json

import numpy as np

from tests.support import tiny
from tests.support.switches import Variant, causal, changed, op, setting

_SIZES = {"intermediate_size": 192, "pad_token_id": 1}
_BIDIRECTIONAL = {"bidirectional": op("attention", causal)}


def _published_nomic(folder):
    """The Hub's config has GPT-2's names."""
    model = tiny.tiny_checkpoint(folder, "nomic_bert", **_SIZES)
    config = {"architectures": ["NomicBertModel"], "model_type": "nomic_bert", "vocab_size": 256, "type_vocab_size": 2}
    config |= {"n_embd": 128, "n_head": 8, "n_layer": 2, "n_inner": 192, "n_positions": 8192}
    config |= {"activation_function": "swiglu", "layer_norm_epsilon": 1e-12, "rotary_emb_scale_base": None}
    config |= {"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0}
    off = ("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved")
    (folder / "config.json").write_text(json.dumps(config | dict.fromkeys(off, False)))
    return tiny.transformers_logits(model)


VARIANTS = {
    "xlm-roberta": Variant(
        "xlm-roberta",
        _SIZES | {"type_vocab_size": 1},
        {"position offset": changed("position", lambda table: np.roll(table, 2, 0))},
    ),
    "mpnet": Variant("mpnet", _SIZES, {"position bias": changed("attn_rel_b", np.zeros_like)}),
    "nomic-bert": Variant(
        "nomic_bert", {}, _BIDIRECTIONAL | {"RoPE base": setting("rope.freq_base", 1e4)}, save=_published_nomic
    ),
    "gemma-embedding": Variant(
        "gemma3_text",
        {"use_bidirectional_attention": True, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24}
        | {"num_hidden_layers": 6},
        _BIDIRECTIONAL | {"window's edge": setting("attention.sliding_window", 26)},
    ),
}
