"""Translates what Ollama's GGUF files state differently, or leave to its engine, into llama.cpp's keys.

Some tensors are renamed, and all stay, a vision tower too. A file in llama.cpp's form is not changed.
"""

from typing import Any

import numpy as np

from qcandle.loaders import interleaved
from qcandle.loaders.gguf import OLLAMA_MXFP4
from qcandle.loaders.model_file import Metadata, ModelFile
from qcandle.quant.formats import MXFP4
from qcandle.quant.tensor import Tensor

_TOKENIZER = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_EPSILON = "gemma3.attention.layer_norm_rms_epsilon"
_SOFT_CAP = "gemma3.final_logit_softcapping"

_RENAMED = {  # after the architecture's prefix
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "norm_top_k_prob": "expert_weights_norm",
}
_MISTRAL3_RENAMED = {
    "rope.scaling_beta": "attention.temperature_scale",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
}
_OLLAMA_KEYS = (  # keys that only Ollama's converter writes
    *(f"{_TOKENIZER}add_{role}_token" for role in ("padding", "unknown")),
    *(f"gemma3.{key}" for key in ("mm.tokens_per_image", "vision.block_count", "rope.local.freq_base")),
)
_SCALED_DEPTHS = (34, 48, 62)  # Gemma 3 4B, 12B and 27B, whose first files also state a context of only 8,192


def translate(file: ModelFile) -> None:
    metadata = file.metadata
    architecture = _scalar(metadata, "general.architecture")
    prefix = f"{architecture}."
    from_ollama = any(key in metadata for key in _OLLAMA_KEYS)
    if architecture == "gemma3" and file.tensors and (from_ollama or _EPSILON not in metadata):
        _gemma3(file)
    elif architecture in ("gemma", "gemma2") and from_ollama:
        _gemma_tokenizer(metadata)
    elif architecture == "gemma4":
        _gemma4(metadata)
    elif architecture == "mistral3":
        _mistral3(metadata)
    elif architecture == "llama":
        _llama(metadata)
    elif architecture == "gptoss":
        _gpt_oss(file)
    elif architecture == "glm4moelite":
        _glm4_moe_lite(metadata)
    elif architecture in ("qwen35", "qwen35moe", "qwen3next"):
        _qwen35(file, prefix)
    elif architecture in ("lfm2", "lfm2moe"):
        _lfm2(file, prefix)
    if prefix + "norm_top_k_prob" in metadata and (experts := file.tensors.get("blk.0.ffn_down_exps.weight")):
        metadata.setdefault(prefix + "expert_feed_forward_length", experts.columns)
    for theirs, usual in _RENAMED.items():
        if prefix + theirs in metadata:
            metadata.setdefault(prefix + usual, metadata[prefix + theirs])
    if _TOKENIZER + "eos_token_ids" in metadata:
        metadata.setdefault("tokenizer.qcandle.end_token_ids", metadata[_TOKENIZER + "eos_token_ids"])
    if architecture == "qwen35moe" and any(name.endswith(".ssm_ba.weight") for name in file.tensors):
        _rename_architecture(metadata, "qwen3next")  # its converter names Qwen3-Next after its successor


def _rename_architecture(metadata: Metadata, name: str) -> None:
    prefix, metadata["general.architecture"] = f"{metadata['general.architecture']}.", name
    for key in [key for key in metadata if key.startswith(prefix)]:
        metadata[f"{name}.{key.removeprefix(prefix)}"] = metadata.pop(key)


def _scalar(metadata: Metadata, key: str) -> Any:
    """None for an array too, so that the result can be compared. The model's own checks report a wrong type."""
    value = metadata.get(key)
    return None if isinstance(value, list | np.ndarray) else value


def _gemma3(file: ModelFile) -> None:
    metadata = file.metadata
    metadata.setdefault(_EPSILON, 1e-6)
    if "gemma3.rope.global.freq_base" in metadata and _scalar(metadata, _SOFT_CAP) == 30:
        del metadata[_SOFT_CAP]  # the first converter wrote Gemma 2's value for models that have none
    context, layers = (_scalar(metadata, f"gemma3.{key}") for key in ("context_length", "block_count"))
    stated = any(f"gemma3.rope.scaling.{key}" in metadata for key in ("type", "factor"))
    if not stated and (context == 131072 or layers in _SCALED_DEPTHS):
        metadata |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    metadata.setdefault("gemma3.rope.freq_base", metadata.get("gemma3.rope.global.freq_base", 1e6))

    if embedding := file.tensors.get("token_embd.weight"):  # the text-only models have no row for <image_soft_token>
        for key in (_TOKENIZER + name for name in ("tokens", "scores", "token_type")):
            if isinstance(values := metadata.get(key), list | np.ndarray) and len(values) == embedding.rows + 1:
                metadata[key] = values[:-1]
    _gemma_tokenizer(metadata)


def _gemma_tokenizer(metadata: Metadata) -> None:
    if _scalar(metadata, _TOKENIZER + "model") == "llama":
        metadata.setdefault(_TOKENIZER + "add_space_prefix", False)
        metadata.setdefault(_TEMPLATE, "gemma")  # Ollama keeps its own, in Go's syntax, in another file


def _gpt_oss(file: ModelFile) -> None:
    metadata, stored, file.tensors = file.metadata, file.tensors, {}
    _rename_architecture(metadata, "gpt-oss")
    metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
    if "gpt-oss.feed_forward_length" in metadata:
        metadata.setdefault("gpt-oss.expert_feed_forward_length", metadata["gpt-oss.feed_forward_length"])
    if _scalar(metadata, _TOKENIZER + "model") == "gpt2":
        metadata[_TOKENIZER + "pre"] = "gpt-4o"
        metadata.setdefault(_TEMPLATE, "gpt-oss")
    for name, tensor in stored.items():
        name = name.replace(".attn_out.", ".attn_output.").replace(".ffn_norm.", ".post_attention_norm.")
        name += ".weight" if name.endswith(".attn_sinks") else ""
        tensor = _standard_mxfp4(tensor) if tensor.format == OLLAMA_MXFP4 else tensor
        if ".ffn_gate_up_exps." in name and len(tensor.shape) > 1:
            split = interleaved.alternate_columns if name.endswith(".bias") else interleaved.alternate_rows
            file.tensors |= zip((name.replace("gate_up", part) for part in ("gate", "up")), split(tensor), strict=True)
        else:
            file.tensors[name] = tensor


def _standard_mxfp4(tensor: Tensor) -> Tensor:
    def read(start: int, stop: int) -> np.ndarray:
        blocks = (rows := tensor.read(start, stop)).reshape(-1, MXFP4.size)
        return interleaved.mxfp4_blocks(blocks[:, 0], blocks[:, 1:]).reshape(rows.shape)

    return Tensor(MXFP4, tensor.shape, read, tensor.release, origin=tensor.derived_origin("codes reordered"))


def _glm4_moe_lite(metadata: Metadata) -> None:
    """It has the sizes of a head under the keys for those of the cache, and the reverse."""
    _rename_architecture(metadata, "deepseek2")
    rank = _scalar(metadata, "deepseek2.attention.kv_lora_rank")
    rotated = _scalar(metadata, "deepseek2.rope.dimension_count")
    if isinstance(rank, int) and isinstance(rotated, int):
        for key, cached in (("key_length", rank + rotated), ("value_length", rank)):
            key = f"deepseek2.attention.{key}"
            metadata |= {f"{key}_mla": metadata.get(key, 0), key: cached}
    metadata["deepseek2.attention.head_count_kv"] = 1
    if _scalar(metadata, _TOKENIZER + "model") == "gpt2":
        metadata[_TOKENIZER + "pre"] = "glm4"


def _gemma4(metadata: Metadata) -> None:
    if (_scalar(metadata, _TOKENIZER + "model"), _scalar(metadata, _TOKENIZER + "pre")) == ("llama", "gemma4"):
        metadata.setdefault(_TOKENIZER + "add_space_prefix", False)
        if _TOKENIZER + "merges" in metadata:  # its scores are only the tokens' numbers
            metadata[_TOKENIZER + "model"] = "gemma4"


def _mistral3(metadata: Metadata) -> None:
    if _scalar(metadata, "mistral3.rope.scaling.type") in ("", "default"):
        del metadata["mistral3.rope.scaling.type"]
    for theirs, usual in _MISTRAL3_RENAMED.items():
        if f"mistral3.{theirs}" in metadata:
            metadata.setdefault(f"mistral3.{usual}", metadata[f"mistral3.{theirs}"])


def _llama(metadata: Metadata) -> None:
    if "llama.attention.head_dim" in metadata:  # beside it, Ollama's converter writes width / heads here
        metadata["llama.rope.dimension_count"] = metadata["llama.attention.head_dim"]
    tokens = metadata.get(_TOKENIZER + "tokens")
    is_llama3 = isinstance(tokens, list) and len(tokens) > 128009 and str(tokens[128009]) == "<|eot_id|>"
    if is_llama3 and _scalar(metadata, _TOKENIZER + "pre") in (None, "", "default"):
        metadata[_TOKENIZER + "pre"] = "llama-bpe"
        metadata.setdefault(_TEMPLATE, "llama3")


def _qwen35(file: ModelFile, prefix: str) -> None:
    metadata, heads, sections = file.metadata, prefix + "attention.head_count_kv", prefix + "rope.dimension_sections"
    if isinstance(counts := metadata.get(heads), np.ndarray) and counts.any():
        metadata[heads] = counts.max()
        metadata.setdefault(prefix + "attention.recurrent_layers", counts == 0)
    if isinstance(sizes := metadata.get(sections), np.ndarray) and len(sizes) == 3:
        metadata[sections] = np.pad(sizes, (0, 1))
    for name in [name for name in file.tensors if name.endswith(".ssm_dt")]:
        file.tensors[f"{name}.bias"] = file.tensors.pop(name)


def _lfm2(file: ModelFile, prefix: str) -> None:
    if "output_norm.weight" in file.tensors and "token_embd_norm.weight" not in file.tensors:
        file.tensors["token_embd_norm.weight"] = file.tensors.pop("output_norm.weight")
        if _scalar(file.metadata, _TOKENIZER + "model") == "gpt2":
            file.metadata[_TOKENIZER + "pre"] = "lfm2"
        if gate := file.tensors.get("blk.0.ffn_gate.weight"):  # the stated size may be the config's, unadjusted
            file.metadata[prefix + "feed_forward_length"] = gate.rows
