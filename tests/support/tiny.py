"""Tiny random models: as a ModelFile without torch, and as transformers checkpoints.

Each has 8 heads and 2 KV heads, since 4 and 2 hide a wrong permutation, and attention that is far from uniform.
"""

import os
import re

import numpy as np

from qcandle import models
from qcandle.loaders.model_file import ModelFile
from qcandle.quant import formats
from qcandle.quant.tensor import Tensor
from qcandle.runtime.devices import create_engine
from qcandle.runtime.encoder_input import EncoderInput
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence

BACKENDS = ["numpy", "cpu"] + ["cuda"] * bool(os.environ.get("QCANDLE_TEST_GPU"))
"""The devices on which every model is tested."""

NATIVE = [device for device in BACKENDS if device != "numpy"]

DECODERS = [name for name, f in models.ARCHITECTURES.items() if "decoder" in f.programs and not f.encoder_decoder]

_ENCODERS = ("bert", "xlm-roberta", "mpnet", "nomic_bert")  # model types

TOKENS = np.random.default_rng(0).integers(3, 256, 100).tolist()
"""More than a page of the cache, and than the windows and original contexts of the models here."""

SOURCE = TOKENS[::-1] + TOKENS[:21]
"""What T5's encoder reads."""

MEL = np.random.default_rng(0).uniform(-1, 1, (140, 32)).astype(np.float32)
"""What Whisper's encoder reads: frames for more than a page of positions."""


def _cycled(*values):
    return lambda layers: np.resize(np.int32(values), layers)


_DELTA_NET = {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 2, "ssm.time_step_rank": 4}
_DELTA_NET |= {"ssm.inner_size": 128, "full_attention_interval": 2}
_ROUTED = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64}
_SHARED = _ROUTED | {"expert_shared_feed_forward_length": 96}
_LFM2 = {"shortconv.l_cache": 3, "attention.head_count_kv": lambda layers: np.arange(layers, 0, -1, np.int32) % 2 * 2}
_SCAN = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 8}
_SCAN |= {"ssm.inner_size": 256}
_GRANITE = {"embedding_scale": 6.0, "residual_scale": 0.4, "logit_scale": 3.0}
_NEMOTRON = _SCAN | {"attention.head_count_kv": _cycled(2, 0, 0), "attention.layer_norm_epsilon": 1e-5}

_OWN_SETTINGS = {
    "mamba2": _SCAN,
    "granite": _GRANITE,
    "granitemoe": _GRANITE | {"expert_count": 4, "expert_used_count": 2},
    "granitehybrid": _GRANITE | _SCAN | {"attention.head_count_kv": _cycled(2, 0), "rope.scaling.finetuned": False},
    "nemotron_h": _NEMOTRON | {"feed_forward_length": _cycled(0, 0, 256)},
    "nemotron_h_moe": _NEMOTRON | _SHARED | {"feed_forward_length": _cycled(0, 64, 0)},
    "gpt-oss": {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64}
    | {"attention.sliding_window": 24},
    "deepseek2": {"attention.q_lora_rank": 64, "attention.kv_lora_rank": 64, "rope.dimension_count": 16}
    | {"attention.head_count_kv": 1, "attention.key_length": 80, "attention.value_length": 64}
    | {"attention.key_length_mla": 48, "attention.value_length_mla": 32, "expert_gating_func": 2}
    | {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64, "expert_shared_count": 1}
    | {"leading_dense_block_count": lambda layers: layers // 2},
    "glm4moe": _ROUTED | {"expert_shared_count": 1, "leading_dense_block_count": lambda layers: layers // 2},
    "gemma4": {"attention.key_length": 32, "attention.value_length": 32, "attention.scale": 0.2}
    | {"attention.key_length_swa": 16, "attention.value_length_swa": 16, "embedding_length_per_layer_input": 32}
    | {"attention.sliding_window": 40, "attention.sliding_window_pattern": lambda layers: np.arange(layers) % 2 == 0}
    | {"attention.shared_kv_layers": lambda layers: max(layers - 2, 0)},
    "mistral3": {"attention.temperature_scale": 0.1, "rope.scaling.original_context_length": 32},
    "qwen2moe": _SHARED,
    "qwen35": _DELTA_NET,
    "qwen35moe": _DELTA_NET | _SHARED,
    "qwen3next": _DELTA_NET | _SHARED,
    "lfm2": _LFM2,
    "lfm2moe": _LFM2 | _ROUTED | {"expert_gating_func": 2, "leading_dense_block_count": lambda layers: layers // 2},
    "whisper": {"audio.context_length": len(MEL) // 2, "audio.num_mel_bins": MEL.shape[1]},
    "rwkv5": {"wkv.head_size": 16},
    "rwkv6": {"wkv.head_size": 16, "time_mix_extra_dim": 8, "time_decay_extra_dim": 12},
    "rwkv7": {"wkv.head_size": 16}
    | {f"attention.{name}_lora_rank": 12 for name in ("decay", "iclr", "value_residual_mix", "gate")},
}
"""What `tiny_model` needs for a family beyond the common sizes. A value may be a function of the number of layers."""


def logits(file, tokens=TOKENS, device="numpy", context=None):
    """Or, of a model that has no decoder, its hidden states."""
    family = models.identify(file)
    programs = family.programs[: 1 + family.encoder_decoder]
    engine, *encoder = engines = [create_engine(*models.build(file, context, name), device=device) for name in programs]
    try:
        if not encoder:
            return engine.logits(tokens)
        engine.encoder = encoder[0]
        hears = family.name == "whisper"
        source = EncoderInput([0] * (len(MEL) // 2), family.encoder_inputs(MEL)) if hears else EncoderInput(SOURCE)
        return engine.step([Feed(Sequence(), list(tokens), len(tokens), source=source)])[0]
    finally:
        for each in engines:
            each.close()


def tiny_model(
    architecture="llama",
    format="F32",
    *,
    vocabulary=256,
    context=512,
    layers=2,
    width=128,
    hidden=256,
    heads=8,
    kv_heads=2,
    head_size=None,
    window=None,
    experts=None,
    tied=False,
    settings=None,
    seed=0,
):
    """A ModelFile with no tokenizer.

    `format` is the matrices' type, by name or not, or a function from (name, shape) to one. `settings` are further
    GGUF keys, without the architecture's prefix.
    """
    values = {
        "vocab_size": vocabulary,
        "context_length": context,
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": heads if architecture in ("gpt2", "bert", "mpnet", "nomic-bert", "t5") else kv_heads,
        models.ARCHITECTURES[architecture].eps_key: 1e-5,
    }
    if head_size:
        values |= {"attention.key_length": head_size, "attention.value_length": head_size}
    if window:
        values["attention.sliding_window"] = window
    if experts or architecture == "qwen3moe":
        values |= {"expert_count": experts or 4, "expert_used_count": 2, "expert_feed_forward_length": hidden}
    metadata = {"general.architecture": architecture}
    metadata |= {
        f"{architecture}.{key}": value(layers) if callable(value) else value
        for key, value in (values | _OWN_SETTINGS.get(architecture, {}) | (settings or {})).items()
    }

    random, tensors = np.random.default_rng(seed), {}
    for name, shape in models.tensor_shapes(metadata, tied).items():
        weights = _random_weights(random, shape, around_one=name.endswith(".weight"))
        if name.endswith("ssm_norm.weight") and len(shape) > 1:
            weights = weights + 1
        if re.match(r".*attn_q\.", name) and architecture.startswith("t5"):  # T5 does not scale its scores
            weights = weights * (heads / shape[0]) ** 0.5
        if name.endswith("ssm_a"):
            weights = -np.exp(weights - 2)
        arrays = r"gate_inp|conv1d|shortconv.conv|token_types|attn_rel_b|time_mix_(first|lerp|.*\d)|ssm_(a$|d$|norm)"
        if len(shape) == 1 or re.search(arrays, name):
            tensors[name] = Tensor.from_floats(weights)
        else:
            tensors[name] = _stored(weights, format(name, shape) if callable(format) else format)
    return ModelFile(f"tiny-{architecture}", metadata, tensors)


def _random_weights(random, shape, around_one):
    """Matrices keep the size of their input, so attention scores have a spread of about one."""
    noise = random.standard_normal(shape, np.float32)
    return noise * shape[-1] ** -0.5 if len(shape) > 1 else 0.3 * noise + around_one


def _stored(weights, format):
    format = formats.writable(format) if isinstance(format, str) else format
    if format is formats.F32:
        return Tensor.from_floats(weights)
    from qcandle.quant.quantizer import quantize_rows

    return Tensor.from_bytes(format, weights.shape, quantize_rows(weights.reshape(-1, weights.shape[-1]), format))


def tiny_transformer(model_type="llama", seed=0, **config):
    """A float32 transformers model. `config` overrides the tiny sizes and transformers' defaults."""
    import torch
    import transformers

    sizes = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 8}
    sizes |= {"max_position_embeddings": 256, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    if model_type not in ("falcon", "gpt2", *_ENCODERS):
        sizes |= {"intermediate_size": 192, "num_key_value_heads": 2}
    if model_type == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        settings = transformers.Gemma3Config(text_config=sizes | config, vision_config=vision | {"image_size": 256})
    elif model_type in ("qwen3_5", "qwen3_5_moe"):
        vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 128}
        settings = transformers.AutoConfig.for_model(model_type, text_config=sizes | config, vision_config=vision)
    else:
        settings = transformers.AutoConfig.for_model(model_type, **sizes | config)
    kinds = dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "AutoModelForImageTextToText")
    kind = kinds.get(model_type, "AutoModelForCausalLM")
    kind = "AutoModel" if model_type in _ENCODERS or config.get("use_bidirectional_attention") else kind
    model = getattr(transformers, kind).from_config(settings, attn_implementation="eager").eval()
    random = np.random.default_rng(seed)
    for name, parameter in model.named_parameters():
        less_one = model_type.startswith(("gemma", "qwen3_5", "qwen3_next")) and "linear_attn" not in name
        values = _random_weights(random, tuple(parameter.shape), name.endswith(".weight") and not less_one)
        parameter.data = torch.from_numpy(values - 2 if name.endswith("A_log") else values)  # a long memory
    for name, buffer in model.named_buffers():
        if name.endswith(("expert_bias", "e_score_correction_bias")):
            buffer.copy_(torch.from_numpy(_random_weights(random, tuple(buffer.shape), False)))
    return model


def tiny_checkpoint(folder, model_type="llama", seed=0, **config):
    """Saves a `tiny_transformer` in `folder`, with no tokenizer, and returns it."""
    model = tiny_transformer(model_type, seed, **config)
    model.save_pretrained(folder)
    return model


def transformers_logits(model, tokens=TOKENS):
    import torch

    with torch.no_grad():
        return model(torch.tensor([list(tokens)]), use_cache=False)[0][0].float().numpy()
