"""Random models with real shapes, made in seconds with no network.

python bench/random_models.py llama-8b Q4_K_M out.gguf
"""

import functools
import sys
from pathlib import Path

import numpy as np

from qcandle import models
from qcandle.converter.plan import plan_types
from qcandle.converter.writer import write_gguf
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import BF16, F16, F32, FORMATS, MXFP4, WRITABLE, Format
from qcandle.quant.quantizer import quantize_rows
from qcandle.quant.tensor import Tensor

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.blocks import random_tensor

_KEYS = (
    "vocab_size",
    "block_count",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
)
_QWEN35 = {"attention.key_length": 256, "attention.value_length": 256, "rope.dimension_count": 64}
_QWEN35 |= {"rope.dimension_sections": np.int32([11, 11, 10, 0]), "full_attention_interval": 4}
_QWEN35 |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16}
SHAPES = {
    "llama-8b": ("llama", (128256, 32, 4096, 14336, 32, 8), {}),
    "smol-1.7b": ("llama", (49152, 24, 2048, 8192, 32, 32), {}),
    "thin": ("llama", (2048, 3, 2048, 8192, 32, 32), {}),  # three layers of the 1.7B model
    "moe-1gb": (
        "qwen3moe",
        (32000, 16, 1024, 1024, 16, 4),
        {"expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": 1024},
    ),
    "qwen3-30b-a3b": (
        "qwen3moe",
        (151936, 48, 2048, 6144, 32, 4),
        {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
        | {"attention.key_length": 128, "attention.value_length": 128},
    ),
    "gemma4-e2b": (  # half of the vocabulary, since the per-layer embeddings alone would take 1.9 GB
        "gemma4",
        (131072, 35, 1536, np.repeat([6144, 12288], [15, 20]).astype(np.uint32), 8, 1),
        {"attention.key_length": 512, "attention.key_length_swa": 256, "attention.k_eq_v": False}
        | {"attention.value_length": 512, "attention.value_length_swa": 256, "attention.shared_kv_layers": 20}
        | {"attention.sliding_window": 512, "attention.sliding_window_pattern": np.arange(35) % 5 < 4}
        | {"embedding_length_per_layer_input": 256, "final_logit_softcapping": 30.0}
        | {"rope.dimension_count": 512, "rope.dimension_count_swa": 256},
    ),
    "gpt-oss": (  # a sixth of the 20B model's layers and of its vocabulary, so that their shares of a step stay
        "gpt-oss",
        (33536, 4, 2880, 2880, 64, 8),
        {"expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": 2880}
        | {"attention.key_length": 64, "attention.value_length": 64, "attention.sliding_window": 128},
    ),
    "qwen3.5-0.8b": (
        "qwen35",
        (248320, 24, 1024, 3584, 8, 2),
        _QWEN35 | {"ssm.time_step_rank": 16, "ssm.inner_size": 2048},
    ),
    "qwen3.5-moe": (  # a tenth of the layers of 35B-A3B, and a tenth of its vocabulary
        "qwen35moe",
        (24832, 4, 2048, 512, 16, 2),
        _QWEN35
        | {"ssm.time_step_rank": 32, "ssm.inner_size": 4096, "expert_count": 256, "expert_used_count": 8}
        | {"expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512},
    ),
    "rwkv7-1.5b": (
        "rwkv7",
        (65536, 24, 2048, 8192, 0, 0),
        {"wkv.head_size": 64, "attention.layer_norm_epsilon": 1e-5, "attention.gate_lora_rank": 256}
        | {"attention.decay_lora_rank": 96, "attention.iclr_lora_rank": 96}
        | {"attention.value_residual_mix_lora_rank": 64},
    ),
    "granite-4.0-h-1b": (
        "granitehybrid",
        (100352, 40, 1536, 4096, 12, 4),
        {"attention.head_count_kv": np.int32([4 * (layer % 10 == 5) for layer in range(40)])}
        | {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 1, "ssm.time_step_rank": 48}
        | {"ssm.inner_size": 3072, "rope.scaling.finetuned": False, "attention.scale": 1 / 128}
        | {"embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 6.0},
    ),
}
_POOL = 1021  # distinct rows of each type and length


@functools.cache
def _rows(format: Format, columns: int) -> np.ndarray:
    if format.name not in WRITABLE:  # random bytes, with a scale that suits them
        return random_tensor(format, (_POOL, columns)).read(0, _POOL)
    return quantize_rows(np.random.default_rng(0).normal(0, columns**-0.5, (_POOL, columns)), format)


def _tensor(format: Format, shape: tuple[int, ...], seed: int) -> Tensor:
    if len(shape) == 1:
        return Tensor.from_floats(np.ones(shape))
    order = np.random.default_rng(seed).integers(0, _POOL, np.prod(shape[:-1]))
    return Tensor(format, shape, lambda start, stop: _rows(format, shape[-1])[order[start:stop]])


def random_model(
    name: str, mix: str = "Q4_K_M", layers: int | None = None, head: bool = False, vocabulary: int | None = None
) -> ModelFile:
    """Every matrix of the thin model has the one tensor type `mix`. A `head` is for multi-token prediction."""
    architecture, sizes, more = SHAPES[name]
    values = (
        dict(zip(_KEYS, sizes, strict=True)) | more | {"context_length": 8192, "attention.layer_norm_rms_epsilon": 1e-5}
    )
    values["block_count"], values["vocab_size"] = layers or values["block_count"], vocabulary or values["vocab_size"]
    if head:
        values |= {"block_count": values["block_count"] + 1, "nextn_predict_layers": 1}
    metadata = {"general.architecture": architecture, "tokenizer.ggml.model": "none"}
    metadata |= {f"{architecture}.{key}": value for key, value in values.items()}
    shapes = models.tensor_shapes(metadata, tied=architecture in ("gemma4", "qwen35", "granitehybrid"))
    if architecture == "granitehybrid":  # optional in the table, but llama.cpp cannot run without
        shapes |= {key.replace("weight", "bias"): shape[:1] for key, shape in shapes.items() if "conv1d" in key}
    tensors = {key: _tensor(F32, shape, 0) for key, shape in shapes.items()}
    if architecture == "gemma4":  # it has vectors that are optional
        shapes |= {"rope_freqs.weight": (256,)} | {
            f"blk.{layer}.layer_output_scale.weight": (1,) for layer in range(35)
        }
        tensors = {key: _tensor(BF16, shape, 0) for key, shape in shapes.items()}  # one matrix keeps this type
    if architecture == "gpt-oss":  # as published, and every mix keeps them so
        tensors |= {key: _tensor(MXFP4, shape, 0) for key, shape in shapes.items() if key.endswith("_exps.weight")}
    if architecture == "rwkv7":  # most of the low-rank matrices keep this type
        tensors |= {key: _tensor(F16, shape, 0) for key, shape in shapes.items() if len(shape) == 2}
    if name == "thin":
        plan = dict.fromkeys(shapes, FORMATS[mix])
    else:
        plan = plan_types(ModelFile(name, metadata, tensors), mix)
    tensors = {key: _tensor(plan[key], shape, seed) for seed, (key, shape) in enumerate(shapes.items())}
    decays = {key: Tensor.from_floats(np.full(shape, -0.1)) for key, shape in shapes.items() if key.endswith("ssm_a")}
    return ModelFile(name, metadata, tensors | decays)


if __name__ == "__main__":
    model = random_model(*sys.argv[1:3])
    write_gguf(sys.argv[3], model.metadata, model.tensors)
