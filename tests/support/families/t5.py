"""T5 and its relatives. The decoder reads `tiny.TOKENS`, after the encoder has read `tiny.SOURCE`."""

import functools

import numpy as np

from qcandle.converter.checkpoint import from_checkpoint
from qcandle.models import t5
from tests.support import tiny
from tests.support.switches import Variant, changed, setting, without

_SIZES = {"vocab_size": 256, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_heads": 3, "num_layers": 2}


def save(folder, kind="T5ForConditionalGeneration", gains=None, **config):
    """`gains` multiply the matrices whose names end in them."""
    import torch
    import transformers

    family = getattr(transformers, kind)
    model = family(family.config_class(**_SIZES, decoder_start_token_id=0, **config)).eval()
    if config.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    random = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        gain = ({"q": _SIZES["d_kv"] ** -0.5, "relative_attention_bias": 2} | (gains or {})).get(name.split(".")[-2], 1)
        parameter.data = torch.from_numpy(tiny._random_weights(random, tuple(parameter.shape), True) * np.float32(gain))
    model.save_pretrained(folder)
    tokens, source = torch.tensor([tiny.TOKENS]), torch.tensor([tiny.SOURCE])
    with torch.no_grad():
        return (model(tokens) if "Encoder" in kind else model(source, decoder_input_ids=tokens))[0][0].numpy()


def _no_headroom(folder, patch):
    """Without it the logits are NaN, which is an error. Clipping to float16's range is the nearest that runs."""
    from qcandle.kernels.reference import attention

    cached = attention.as_cached
    patch.setattr(t5, "HEADROOM", 1.0)
    patch.setattr(attention, "as_cached", lambda heads, kv_type: cached(heads.clip(-65504, 65504), kv_type))
    return from_checkpoint(folder)


def _variant(model_type, switches, **settings):
    return Variant(model_type, {}, switches, save=functools.partial(save, **settings))


_FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}

VARIANTS = {
    "t5": _variant(
        "t5",
        {
            "encoder's bias": changed("enc.*rel_b", np.zeros_like),
            "decoder's bias": changed("dec.*rel_b", np.zeros_like),
            "cross-attention's keys": changed("cross_attn_k", np.zeros_like),
            "scaled output": setting("scale_decoder_outputs", False),
        },
    ),
    "flan-t5": _variant("t5", {"own output": without("^output")}, num_decoder_layers=1, **_FLAN),
    "t5 beyond float16": _variant(
        "t5", {"headroom": _no_headroom}, gains={"q": 1e-6, "k": 2e5, "v": 2e5, "wi": 1e5, "shared": 1e5}
    ),
    "mt5": _variant("mt5", {}, kind="MT5ForConditionalGeneration", num_decoder_layers=3),
    "umt5": _variant(
        "umt5",
        {"a bias for each layer": without(r"blk\.1\.attn_rel_b"), "reach": setting("attention.relative_max_distance")},
        kind="UMT5ForConditionalGeneration",
        relative_attention_max_distance=40,
    ),
    "t5encoder": _variant("t5", {}, kind="T5EncoderModel"),
}
