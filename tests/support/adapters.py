"""Random adapters, made and run by PEFT."""

import warnings

import numpy as np

from tests.support import tiny


def peft_model(model, seed=1, **config):
    """Rank 4 on every linear layer, unless `config` says otherwise. All that PEFT would train is moved at random."""
    import peft
    import torch

    with warnings.catch_warnings(action="ignore"):
        settings = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config)
        adapted = peft.get_peft_model(model, settings).eval()
    random = np.random.default_rng(seed)
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad:
            noise = torch.from_numpy(random.standard_normal(tuple(parameter.shape), np.float32))
            parameter.data = 0.07 * noise if "lora_" in name else parameter.data + 0.03 * noise
    return adapted


def saved_adapter(folder, model, seed=1, tokens=tiny.TOKENS, save=None, **config):
    """Saves an adapter for the transformers `model` in `folder`, and returns PEFT's logits."""
    adapted = peft_model(model, seed, **config)
    with warnings.catch_warnings(action="ignore"):
        adapted.save_pretrained(folder, **save or {})
    return tiny.transformers_logits(adapted, tokens)
