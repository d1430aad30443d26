"""Mistral Small 3 and Ministral 3, inside their multimodal wrapper."""

import functools

from tests.support import tiny
from tests.support.switches import Variant, rope, setting, untransformed

_SMALL = {"head_dim": 32, "sliding_window": None, **rope("default")}
_YARN = {"factor": 16.0, "original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}
_MINISTRAL = {"head_dim": 32, **rope("yarn", **_YARN, beta_fast=32.0, beta_slow=1.0, llama_4_scaling_beta=0.3)}
_TIED = _MINISTRAL | {"tie_word_embeddings": True}


def _wrapped(model_type, config, folder):
    import transformers

    text = tiny.tiny_transformer(model_type, **config)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tied = text.config.tie_word_embeddings
    settings = transformers.Mistral3Config(text_config=text.config, vision_config=vision, tie_word_embeddings=tied)
    model = transformers.Mistral3ForConditionalGeneration(settings).eval()
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.save_pretrained(folder)
    return tiny.transformers_logits(model)


VARIANTS = {
    "mistral3-small": Variant(
        "mistral3",
        _SMALL,
        {"interleaving": untransformed("attn_[qk]")},
        save=functools.partial(_wrapped, "mistral", _SMALL),
    ),
    "mistral3-ministral": Variant(
        "mistral3",
        _TIED,
        {
            "query scale": setting("attention.temperature_scale"),
            "YaRN": setting("rope.scaling.type", "linear"),
            "no magnitude": setting("rope.scaling.attn_factor"),
        },
        save=functools.partial(_wrapped, "ministral3", _TIED),
    ),
    "mistral3-text": Variant("ministral3", _MINISTRAL, {}),
}
