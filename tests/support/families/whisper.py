"""Whisper. The decoder reads `tiny.TOKENS`, after the encoder has read `tiny.MEL`."""

import numpy as np

from qcandle.converter.checkpoint import from_checkpoint
from qcandle.models import whisper
from tests.support import tiny
from tests.support.switches import Variant, changed

_SIZES = {"vocab_size": 256, "d_model": 64, "num_mel_bins": tiny.MEL.shape[1], "max_target_positions": 128}
_SIZES |= {"max_source_positions": len(tiny.MEL) // 2, "encoder_layers": 3, "decoder_layers": 2}  # unequal, as in turbo
_SIZES |= {
    f"{stack}_{key}": n for stack in ("encoder", "decoder") for key, n in (("attention_heads", 4), ("ffn_dim", 96))
}
_SIZES |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
_GAINS = {"conv1.weight": 0.3, "conv2.weight": 0.3, "conv1.bias": 4, "encoder_attn.q_proj.weight": 3}


def random_model(**config):
    import torch
    import transformers

    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**_SIZES | config)).eval()
    random = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        values = tiny._random_weights(random, tuple(parameter.shape), name.endswith(".weight"))
        gain = next((gain for end, gain in _GAINS.items() if name.endswith(end)), 1)
        parameter.data = torch.from_numpy(values * np.float32(gain))
    return model


def save(folder):
    import torch

    (model := random_model()).save_pretrained(folder)
    with torch.no_grad():
        return model(torch.from_numpy(tiny.MEL.T[None]), decoder_input_ids=torch.tensor([tiny.TOKENS]))[0][0].numpy()


def _unpadded(folder, patch):
    patch.setattr(whisper, "_past_the_start", lambda positions: np.ones((len(positions), 1), np.float32))
    return from_checkpoint(folder)


VARIANTS = {
    "whisper": Variant(
        "whisper",
        {},
        {
            "encoder's positions": changed("enc.position_embd", np.zeros_like),
            "first convolution's bias": changed("conv1.bias", np.zeros_like),
            "cross-attention's keys": changed("cross_attn_k", np.zeros_like),
            "second convolution's padding": _unpadded,
        },
        save=save,
    )
}
