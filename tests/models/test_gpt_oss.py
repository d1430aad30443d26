"""gpt-oss as it is published, with experts in MXFP4, and as Ollama stores it."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from qcandle import QcandleError, loaders
from qcandle.calibration import budget
from qcandle.converter.checkpoint import from_checkpoint
from qcandle.converter.plan import parse_overrides, plan_types
from qcandle.loaders.gguf import OLLAMA_MXFP4, read_gguf
from qcandle.loaders.safetensors import read_stored
from qcandle.quant.formats import MXFP4
from qcandle.quant.tensor import Tensor
from tests.support import files, peer_converter, tiny
from tests.support.families import gpt_oss
from tests.support.oracles import llama_cpp_folder, relative_error


def save_published(folder, change=lambda tensors: None):
    """Returns the model, whose experts transformers has dequantized."""
    import torch
    from safetensors.torch import save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, random, tensors = gpt_oss.transformer(), np.random.default_rng(0), {}
    for name, parameter in model.named_parameters():
        if name.endswith("_proj"):
            experts, inputs, outputs = parameter.shape
            blocks = torch.from_numpy(random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8))
            scales = torch.from_numpy(
                random.integers(0, 3, blocks.shape[:-1], np.uint8) + (122 if "up" in name else 117)
            )
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            tensors[name] = parameter.data.bfloat16()
            parameter.data = tensors[name].float()
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_dict() | {"architectures": ["GptOssForCausalLM"]}
    scaling = dict(config.pop("rope_parameters"))
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    return model


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxfp4")
    return folder, tiny.transformers_logits(save_published(folder))


def stored_bytes(tensor):
    return tensor.format, tensor.shape, tensor.read(0, tensor.rows).tobytes()


@pytest.mark.parametrize("device", tiny.BACKENDS)
def test_mxfp4_matches_transformers(published, device):
    errors = map(relative_error, tiny.logits(from_checkpoint(published[0]), device=device), published[1])
    assert np.median(list(errors)) < (2e-3 if device == "numpy" else 0.03)  # the others round inputs to int8


def test_mxfp4_has_the_bytes_of_llama_cpps_converter(published, tmp_path):
    command = [sys.executable, peer_converter.__file__, llama_cpp_folder(), published[0], tmp_path / "theirs.gguf"]
    subprocess.run(command, capture_output=True, check=True)
    theirs, ours = read_gguf(tmp_path / "theirs.gguf").tensors, from_checkpoint(published[0]).tensors
    assert theirs.keys() == ours.keys()
    assert sum(tensor.format is MXFP4 for tensor in ours.values()) == 6
    for name, tensor in ours.items():
        if "_exps" in name:
            assert stored_bytes(tensor) == stored_bytes(theirs[name]), name


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q8_0", "BF16", "MXFP4_MOE"])
def test_no_mix_requantizes_the_experts_unless_asked(published, mix):
    file = from_checkpoint(published[0])
    experts = [name for name in file.tensors if name.endswith("_exps.weight")]
    plan = plan_types(file, mix, parse_overrides({r"1\.ffn_down": "Q5_0"}))
    assert [plan[name].name for name in experts] == ["MXFP4"] * 5 + ["Q5_0"]
    assert budget.choices(file, ()).keys().isdisjoint(experts)


@pytest.mark.parametrize("cut", [None, np.s_[:, :-2], np.s_[..., :1]])
def test_scales_that_are_missing_or_do_not_fit(tmp_path, cut):
    def damage(tensors):
        scales = tensors.pop(name := "model.layers.0.mlp.experts.down_proj_scales")
        tensors |= {name: scales[cut].contiguous()} if cut else {}

    save_published(tmp_path, damage)
    with pytest.raises(QcandleError, match="down_proj_blocks has no scales that fit"):
        from_checkpoint(tmp_path)


@pytest.mark.parametrize("first_form", [False, True])
def test_ollamas_forms(published, tmp_path, first_form):
    """The first keeps the checkpoint's interleaved rows and order of codes, under a type number of its own."""
    file, stored = from_checkpoint(published[0]), read_stored(published[0])
    unstated = ("scaling.type", "yarn", "attn_factor", "swiglu", "expert_feed", "dimension_count", "vocab_size")
    metadata = {
        k.replace("gpt-oss", "gptoss"): v for k, v in file.metadata.items() if not any(s in k for s in unstated)
    }
    metadata |= {"general.architecture": "gptoss", "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "default"}
    tensors = {}
    for name, tensor in file.tensors.items():
        name = name.replace("attn_output", "attn_out").replace("post_attention", "ffn").replace("sinks.weight", "sinks")
        tensors |= {} if first_form and "_exps" in name else {name: tensor}
    for layer, matrix in ((layer, matrix) for layer in range(2 * first_form) for matrix in ("gate_up", "down")):
        parts = (stored[f"model.layers.{layer}.mlp.experts.{matrix}_proj_{p}"] for p in ("scales", "blocks", "bias"))
        scales, codes, tensors[f"blk.{layer}.ffn_{matrix}_exps.bias"] = parts
        blocks = np.hstack([scales.read(0, scales.rows).reshape(-1, 1), codes.read(0, codes.rows)])
        shape = (*scales.shape[:2], 32 * scales.columns)
        tensors[f"blk.{layer}.ffn_{matrix}_exps.weight"] = Tensor.from_bytes(OLLAMA_MXFP4, shape, blocks)
    blob = loaders.open_file(files.saved(tmp_path / "blob", replace(file, metadata=metadata, tensors=tensors)))
    assert blob.metadata["tokenizer.ggml.pre"] == "gpt-4o"
    np.testing.assert_array_equal(tiny.logits(blob), tiny.logits(file))
