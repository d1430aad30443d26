"""NVFP4 and Q2_0 files, and the `.scale` tensors that multiply a matrix's products."""

import numpy as np
import pytest

from qcandle import QcandleError, models
from qcandle.converter.writer import write_gguf
from qcandle.loaders.gguf import read_gguf
from qcandle.quant.formats import F32, NVFP4, Q2_0
from qcandle.quant.tensor import Tensor
from tests.support import peer_converter, tiny
from tests.support.blocks import random_tensor
from tests.support.oracles import llama_cpp_logits, relative_error


def scaled_model(format, architecture="llama", **sizes):
    file, random = tiny.tiny_model(architecture, **sizes), np.random.default_rng(0)
    for seed, (name, tensor) in enumerate(list(file.tensors.items())):
        if tensor.rows > 1 and "embd" not in name and "gate_inp" not in name:
            file.tensors[name] = random_tensor(format, tensor.shape, seed)
            for kind in ("scale", "input_scale"):
                values = random.uniform(0.3, 1.2, tensor.shape[:-2] or 1)
                file.tensors[name.replace("weight", kind)] = Tensor.from_floats(values)
    return file


def median_error(actual, expected):
    """It leaves out the few tokens for which rounding chooses another expert."""
    return np.median(list(map(relative_error, actual, expected)))


@pytest.mark.parametrize(
    ("format", "architecture"), [(NVFP4, "qwen2"), (NVFP4, "qwen3moe"), (Q2_0, "llama"), (F32, "phi3")], ids=str
)
def test_logits_match_llama_cpp(tmp_path, format, architecture):
    file, path = scaled_model(format, architecture), tmp_path / "m.gguf"
    write_gguf(path, file.metadata | peer_converter.VOCABULARY, file.tensors)
    theirs, file = llama_cpp_logits(path, tiny.TOKENS), read_gguf(path)
    for device in tiny.BACKENDS:
        assert median_error(tiny.logits(file, device=device), theirs) < 0.03
    for name in [name for name in file.tensors if name.startswith("blk.") and name.endswith(".scale")]:
        del file.tensors[name]
    assert median_error(tiny.logits(file), theirs) > 0.2


def test_the_scale_of_a_fused_matrix_serves_each_part():
    apart = scaled_model(NVFP4, experts=4, layers=1)
    fused = scaled_model(NVFP4, experts=4, layers=1)
    gate, up = (fused.tensors.pop(f"blk.0.ffn_{part}_exps.weight").dequantize() for part in ("gate", "up"))
    fused.tensors["blk.0.ffn_gate_up_exps.weight"] = Tensor.from_floats(np.concatenate([gate, up], 1))
    for kind in ("scale", "input_scale"):
        del fused.tensors[f"blk.0.ffn_gate_exps.{kind}"]
        scale = fused.tensors[f"blk.0.ffn_gate_up_exps.{kind}"] = fused.tensors.pop(f"blk.0.ffn_up_exps.{kind}")
        apart.tensors[f"blk.0.ffn_gate_exps.{kind}"] = scale
    assert relative_error(tiny.logits(fused), tiny.logits(apart)) < 1e-5


@pytest.mark.parametrize(
    ("name", "message"),
    [("output.scale", r"has shape \[8\]"), ("token_embd.scale", "no place"), ("blk.0.attn_k_b.scale", "no place")],
)
def test_a_scale_that_cannot_apply_is_refused(name, message):
    file = tiny.tiny_model("deepseek2")
    file.tensors[name] = Tensor.from_floats(np.ones(8))
    with pytest.raises(QcandleError, match=message):
        models.build(file)
