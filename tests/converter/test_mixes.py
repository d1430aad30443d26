import re
import subprocess
from collections import Counter

import numpy as np
import pytest

from qcandle import QcandleError, models
from qcandle.converter import mixes
from qcandle.converter.plan import parse_overrides, plan_types
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import F16, F32
from qcandle.quant.tensor import Tensor
from tests.support import files
from tests.support.oracles import llama_cpp_folder
from tests.support.tiny import tiny_model

MODELS = {
    "llama": {},
    "tied": {"tied": True, "kv_heads": 4},
    "70B": {"layers": 80},
    "ragged": {"width": 288, "hidden": 272, "heads": 4},
    "eight experts": {"experts": 8},
    "qwen3moe": {"architecture": "qwen3moe"},
    "phi3": {"architecture": "phi3"},
    "falcon": {"architecture": "falcon", "layers": 32},
    "gpt2": {"architecture": "gpt2"},
}


def skeleton(layers=18, width=256, hidden=256, tied=False, **sizes):
    """A model of zeros."""
    metadata = tiny_model(layers=1, width=width, hidden=hidden, **sizes).metadata
    metadata[f"{metadata['general.architecture']}.block_count"] = layers
    tensors = {}
    for name, shape in models.tensor_shapes(metadata, tied).items():
        format = F32 if len(shape) == 1 or "gate_inp" in name or "position" in name else F16
        tensors[name] = Tensor.from_bytes(format, shape, np.zeros(np.prod(shape) * format.size, np.uint8))
    return ModelFile("skeleton", metadata, tensors)


def names(plan):
    return {name: format.name for name, format in plan.items()}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("has_importance", [False, True])
def test_choices_are_llama_cpps(tmp_path, model, has_importance):
    command, file = [llama_cpp_folder() / "build/bin/llama-quantize", "--dry-run"], skeleton(**MODELS[model])
    if has_importance:
        keys = {"imatrix.datasets": ["none"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
        shapes = {"in_sum2": (1, file.tensors["token_embd.weight"].columns), "counts": (1, 1)}
        sums = {
            f"blk.0.attn_output.weight.{kind}": Tensor.from_floats(np.ones(shape)) for kind, shape in shapes.items()
        }
        command += ["--imatrix", files.saved(tmp_path / "importance.gguf", ModelFile("", keys, sums))]
    path = files.saved(tmp_path / "m.gguf", file)
    for mix in sorted(set(mixes.FILE_TYPES) - {"MXFP4"}):
        log = subprocess.run([*command, path, mix], capture_output=True, text=True, check=True).stderr
        lines = re.findall(r"\] (\S+) +- \[.*?type = +(\w+), size.*?(?:\((\w+)\))?$", log, re.MULTILINE)
        theirs = {name: (new or old).upper() for name, old, new in lines}
        assert names(plan_types(file, mix, has_importance=has_importance)) == theirs, mix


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


def test_spellings():
    assert {mixes.mix_named(name) for name in ("q4_k_m", "Q4K", "q4-k-m", "Q4_K")} == {"Q4_K_M"}
    with pytest.raises(QcandleError, match="Choose from Q2_K"):
        mixes.mix_named("IQ2_XXS")
