import re
import subprocess
from collections import Counter

import numpy as np
import pytest

import qcandle
from qcandle import QcandleError, models
from qcandle.converter import mixes
from qcandle.converter.plan import parse_overrides, plan_types
from qcandle.loaders.gguf import read_gguf
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import F16, F32
from qcandle.quant.tensor import Tensor
from tests.support import files
from tests.support.oracles import llama_cpp_folder
from tests.support.tiny import tiny_model

_EVERY_THIRD = np.tile(np.int32([0, 0, 2]), 6)
MODELS = {
    "llama": {},
    "tied": {"tied": True, "kv_heads": 4},
    "70B": {"layers": 80},
    "ragged": {"width": 288, "hidden": 272, "heads": 4},
    "eight experts": {"experts": 8},
    "qwen3moe": {"architecture": "qwen3moe"},
    "qwen35moe": {"architecture": "qwen35moe", "settings": {"rope.dimension_sections": np.ones(4, np.int32)}},
    "qwen3next": {"architecture": "qwen3next", "settings": {"expert_feed_forward_length": 256}},
    "lfm2moe": {"architecture": "lfm2moe", "settings": {"attention.head_count_kv": _EVERY_THIRD}},
    "granitehybrid": {
        "architecture": "granitehybrid",
        "settings": {"attention.head_count_kv": _EVERY_THIRD, "expert_count": 4, "expert_used_count": 2}
        | {"expert_shared_feed_forward_length": 256},
    },
    "nemotron_h": {
        "architecture": "nemotron_h",
        "settings": {"attention.head_count_kv": _EVERY_THIRD, "feed_forward_length": np.roll(_EVERY_THIRD, -1) * 128},
    },
    "phi3": {"architecture": "phi3"},
    "falcon": {"architecture": "falcon", "layers": 32},
    "gpt2": {"architecture": "gpt2"},
    "gpt-oss": {"architecture": "gpt-oss", "layers": 8},
    "deepseek2": {"architecture": "deepseek2", "layers": 8, "settings": {"leading_dense_block_count": 2}},
    "rwkv6": {"architecture": "rwkv6", "layers": 3},
    "rwkv7": {"architecture": "rwkv7", "layers": 3},
}


def skeleton(layers=18, width=256, hidden=256, tied=False, settings=None, **sizes):
    """A model of zeros."""
    metadata = tiny_model(layers=1, width=width, hidden=hidden, **sizes).metadata
    for key, value in {"block_count": layers, **(settings or {})}.items():
        metadata[f"{metadata['general.architecture']}.{key}"] = value
    tensors = {}
    for name, shape in models.tensor_shapes(metadata, tied).items():
        precise = re.search(
            r"gate_inp|position|bias|conv(1d)?\.weight|time_mix_(first|lerp|.*\d)|ssm_([ad]$|norm)", name
        )
        format = F32 if len(shape) == 1 or precise else F16
        tensors[name] = Tensor.from_bytes(format, shape, np.zeros(np.prod(shape) * format.size, np.uint8))
    return ModelFile("skeleton", metadata, tensors)


def names(plan):
    return {name: format.name for name, format in plan.items()}


def compare_with_llama_quantize(path, file, options=(), tried=mixes.FILE_TYPES):
    command = [llama_cpp_folder() / "build/bin/llama-quantize", "--dry-run", *options, files.saved(path, file)]
    for mix in sorted(set(tried) - {"MXFP4"}):
        log = subprocess.run([*command, mix], capture_output=True, text=True, check=True).stderr
        lines = re.findall(r"\] (\S+) +- \[.*?type = +(\w+), size.*?(?:\((\w+)\))?$", log, re.MULTILINE)
        theirs = {name: (new or old).upper() for name, old, new in lines}
        assert names(plan_types(file, mix, has_importance=bool(options))) == theirs, mix


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("has_importance", [False, True])
def test_choices_are_llama_cpps(tmp_path, model, has_importance):
    options, file = [], skeleton(**MODELS[model])
    if has_importance:
        keys = {"imatrix.datasets": ["none"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
        shapes = {"in_sum2": (1, file.tensors["token_embd.weight"].columns), "counts": (1, 1)}
        sums = {
            f"blk.0.attn_output.weight.{kind}": Tensor.from_floats(np.ones(shape)) for kind, shape in shapes.items()
        }
        options = ["--imatrix", files.saved(tmp_path / "importance.gguf", ModelFile("", keys, sums))]
    compare_with_llama_quantize(tmp_path / "m.gguf", file, options)


@pytest.mark.parametrize("experts", [None, 4])
def test_gemma4_whose_later_layers_have_no_values(tmp_path, experts):
    settings = {"attention.shared_kv_layers": 3, "embedding_length_per_layer_input": 256}
    file = tiny_model("gemma4", "F16", layers=12, width=256, tied=True, experts=experts, settings=settings)
    compare_with_llama_quantize(tmp_path / "m.gguf", file, tried=["Q3_K_M", "Q4_0", "Q4_K_S", "Q4_K_M", "Q8_0"])


def test_t5_whose_matrices_llama_cpp_counts_in_alphabetical_order(tmp_path):
    settings = {"attention.relative_buckets_count": 32, "decoder_block_count": 5}
    file = tiny_model("t5", "F16", layers=12, width=256, settings=settings)
    compare_with_llama_quantize(tmp_path / "m.gguf", file, tried=["Q2_K", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_XS"])


def test_an_architecture_that_cannot_run_is_quantized_by_names_and_shapes(tmp_path, caplog):
    """Only some layers have values or a feed-forward network, and the other matrices are from many families."""
    source = skeleton()
    absent = re.compile(r"blk\.(\d*[0-2]\.attn_v|\d*[37]\.ffn_down)")
    tensors = {name: tensor for name, tensor in source.tensors.items() if not absent.match(name)}
    roles = "attn_kv_b cross_attn_v cross_attn_k ffn_up_chexps altup_proj laurel_l time_mix_a1 time_mix_key attn_rel_b"
    others = [f"blk.4.{role}" for role in roles.split()] + ["per_layer_model_proj", "per_layer_token_embd"]
    others += ["v.patch_embd", "a.conv1d.1", "a.blk.0.conv_dw", "dec.blk.1.ffn_down", "enc.blk.0.attn_v"]
    tensors |= {f"{name}.weight": tensors["blk.0.attn_q.weight"] for name in others}
    tensors["blk.0.shortconv.conv.weight"] = Tensor.from_floats(np.zeros((256, 32)))
    del tensors["output.weight"]
    metadata = {key.replace("llama.", "olmo2."): value for key, value in source.metadata.items()}
    file = ModelFile("foreign", metadata | {"general.architecture": "olmo2"}, tensors)
    compare_with_llama_quantize(tmp_path / "m.gguf", file, tried=set(mixes.FILE_TYPES) - {"F32"})

    result = read_gguf(qcandle.convert(tmp_path / "m.gguf", tmp_path / "out.gguf", "Q4_K_M"))
    assert {name: tensor.format for name, tensor in result.tensors.items()} == plan_types(file, "Q4_K_M")
    assert "cannot run the architecture 'olmo2'" in caplog.text
    with pytest.raises(QcandleError, match="'olmo2', which is not supported"):
        qcandle.convert(tmp_path / "m.gguf", tmp_path / "calibrated.gguf", calibrate=True)


def test_q4_k_m_of_a_32_layer_llama():
    plan = names(plan_types(skeleton(layers=32), "Q4_K_M"))
    assert Counter(plan.values()) == {"F32": 65, "Q4_K": 193, "Q6_K": 33}  # as llama.cpp reports for Llama 2 7B
    larger = [layer for layer in range(32) if plan[f"blk.{layer}.attn_v.weight"] == "Q6_K"]
    assert larger == [0, 1, 2, 3, *range(6, 28, 3), 28, 29, 30, 31]


def test_rows_that_are_not_whole_blocks_fall_back(caplog):
    plan = names(plan_types(skeleton(**MODELS["ragged"]), "Q4_K_M"))
    assert [plan[f"{name}.weight"] for name in ("output", "blk.0.attn_q", "blk.0.ffn_down")] == ["Q8_0", "Q5_0", "F16"]
    assert "from Q4_K to Q5_0" in caplog.text


def test_the_first_matching_override_decides(caplog):
    file = skeleton()
    plan = names(plan_types(file, "Q4_0", parse_overrides({r"blk\.1\.": "q8_0", "ffn": "Q5K", "fnn": "F16"})))
    roles = ("blk.1.ffn_up", "blk.10.ffn_up", "blk.10.attn_q", "blk.1.ffn_norm")
    assert [plan[f"{role}.weight"] for role in roles] == ["Q8_0", "Q5_K", "Q4_0", "F32"]
    assert "matches 'fnn'" in caplog.text
    for overrides, message in (({"(": "F16"}, "regular expression"), ({".": "Q9"}, "Q9")):
        with pytest.raises(QcandleError, match=message):
            plan_types(file, "Q4_0", parse_overrides(overrides))


def test_the_smallest_types_warn_without_an_importance_matrix(caplog):
    for mix, has_importance in (("IQ3_S", False), ("IQ2_M", True)):
        plan_types(skeleton(layers=1), mix, has_importance=has_importance)
    assert not caplog.text
    plan_types(skeleton(layers=1), "IQ2_M")
    assert "IQ2_S" in caplog.text and "--calibrate" in caplog.text


def test_spellings():
    assert {mixes.mix_named(name) for name in ("q4_k_m", "Q4K", "q4-k-m", "Q4_K")} == {"Q4_K_M"}
    with pytest.raises(QcandleError, match="Choose from Q2_K"):
        mixes.mix_named("TQ1_0")
