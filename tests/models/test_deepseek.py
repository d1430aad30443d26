"""The forms of DeepSeek and GLM-4.7-Flash that transformers and llama.cpp's converter do not write today."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from qcandle import QcandleError, loaders, models
from qcandle.converter.checkpoint import from_checkpoint
from qcandle.converter.encode import encode
from qcandle.loaders.safetensors import read_safetensors
from qcandle.program.state import PAGE, StateLayout
from qcandle.quant.formats import F32, Q8_0
from qcandle.quant.tensor import Tensor
from tests.support import files, tiny
from tests.support.families.deepseek import LATENT, yarn
from tests.support.oracles import llama_cpp_logits, relative_error
from tests.support.peer_converter import VOCABULARY

LIMIT = 1e-2


def median_error(actual, expected):
    """It leaves out the few tokens for which rounding chooses another expert."""
    return np.median(list(map(relative_error, actual, expected)))


def test_the_cache_holds_each_latent_and_rotated_key_once():
    sizes = {"attention.kv_lora_rank": 512, "rope.dimension_count": 64, "attention.key_length_mla": 96}
    program, _ = models.build(tiny.tiny_model("deepseek2", settings=sizes))
    assert StateLayout(program.states).sequence_bytes(PAGE) == 2 * PAGE * (512 + 64) * 2


def test_v2_ranks_groups_by_their_best_expert_and_may_scale_rope_apart(tmp_path):
    config = LATENT | yarn(0.707) | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
    config["rope_parameters"]["mscale"] = 1.5
    expected = tiny.transformers_logits(
        tiny.tiny_checkpoint(tmp_path, "deepseek_v2", routed_scaling_factor=4.0, **config)
    )
    file = from_checkpoint(tmp_path)
    assert relative_error(tiny.logits(file), expected) < LIMIT
    for key in ("expert_group_count", "rope.scaling.attn_factor"):
        without = replace(file, metadata=file.metadata | {f"deepseek2.{key}": None})
        assert relative_error(tiny.logits(without), expected) > 2 * LIMIT


def test_v3_as_published_in_fp8_with_a_layer_for_drafting(checkpoint, tmp_path):
    import torch
    from safetensors.torch import save_file

    folder, expected = checkpoint("deepseek-v3")
    tensors = {name: torch.from_numpy(values) for name, values in load_file(folder / "model.safetensors").items()}
    assert "model.layers.1.mlp.experts.11.up_proj.weight" in tensors
    for name in [name for name in tensors if "proj" in name]:
        rows, columns = tensors[name].shape
        scales = (
            torch.rand(-(-rows // 128), -(-columns // 128), generator=torch.Generator().manual_seed(0)) / 50 + 0.003
        )
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        tensors |= {name: (tensors[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    tensors |= {f"model.layers.2.{name}.weight": torch.ones(4, 4) for name in ("eh_proj", "shared_head.head")}
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": {"type": scaling.pop("rope_type")} | scaling}
    config |= {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}
    config = {key: value for key, value in config.items() if key not in ("head_dim", "qk_head_dim", "rope_interleave")}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    assert median_error(tiny.logits(from_checkpoint(tmp_path)), expected) < 0.2  # FP8 has three bits of mantissa
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 0}))
    with pytest.raises(QcandleError, match=r"no place for the tensor layers\.2\.eh_proj"):
        from_checkpoint(tmp_path)


def with_attn_kv_b(folder, format):
    file, stored = from_checkpoint(folder), read_safetensors(folder)
    metadata = {key: value for key, value in file.metadata.items() if not key.endswith("_mla")}
    sizes = {"head_count_kv": 8, "key_length": 48, "value_length": 24}
    tensors = {name: tensor for name, tensor in file.tensors.items() if not name.endswith(("k_b.weight", "v_b.weight"))}
    for layer in range(2):
        tensors[f"blk.{layer}.attn_kv_b.weight"] = encode(
            "", stored[f"model.layers.{layer}.self_attn.kv_b_proj.weight"], format
        )
    return replace(file, metadata=metadata | {f"deepseek2.attention.{k}": v for k, v in sizes.items()}, tensors=tensors)


@pytest.mark.parametrize("device", tiny.BACKENDS)
@pytest.mark.parametrize(("format", "limit"), [(F32, LIMIT), (Q8_0, 0.03)], ids=str)
def test_older_files_have_attn_kv_b(checkpoint, device, format, limit):
    folder, expected = checkpoint("deepseek-v3")
    assert median_error(tiny.logits(with_attn_kv_b(folder, format), device=device), expected) < limit


def test_llama_cpp_reads_that_older_file_alike(checkpoint, tmp_path):
    file = with_attn_kv_b(checkpoint("deepseek-v3")[0], F32)
    path = files.saved(tmp_path / "old.gguf", replace(file, metadata=file.metadata | VOCABULARY))
    assert median_error(tiny.logits(file), llama_cpp_logits(path, tiny.TOKENS, 256)) < LIMIT


@pytest.mark.parametrize(("vocabulary", "function"), [(154880, "sigmoid"), (102400, "softmax")])
def test_a_file_that_does_not_state_its_router(vocabulary, function):
    file = tiny.tiny_model("deepseek2")
    del file.metadata["deepseek2.expert_gating_func"]
    file.metadata["deepseek2.vocab_size"] = vocabulary
    assert models.identify(file).feed_forwards[1].router.function == function


def test_ollamas_glm_with_a_layer_for_drafting(checkpoint, tmp_path):
    folder, expected = checkpoint("glm-4.7-flash")
    file = from_checkpoint(folder)
    sizes = {"head_count_kv": 8, "key_length": 48, "value_length": 48, "key_length_mla": 80, "value_length_mla": 64}
    metadata = file.metadata | {f"deepseek2.attention.{key}": size for key, size in sizes.items()}
    metadata |= {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1, "general.architecture": "glm4moelite"}
    file.metadata = {key.replace("deepseek2", "glm4moelite"): value for key, value in metadata.items()}
    file.tensors["blk.2.nextn.enorm.weight"] = Tensor.from_floats(np.ones(128))
    assert relative_error(tiny.logits(loaders.open_file(files.saved(tmp_path / "blob", file))), expected) < LIMIT
