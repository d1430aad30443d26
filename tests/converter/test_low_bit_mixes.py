"""Whole files in IQ1, IQ2 and IQ3."""

import gguf
import numpy as np
import pytest

import qcandle
from qcandle.converter.mixes import FILE_TYPES
from qcandle.loaders.gguf import read_gguf
from qcandle.loaders.model_file import bits_per_weight
from qcandle.quant.formats import GridFormat
from tests.calibration.test_calibrating import LETTERS, divergence
from tests.support import files, tiny
from tests.support.oracles import llama_cpp_logits, relative_error


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    (folder / "text.txt").write_text("".join(LETTERS[:1100]))
    return files.saved(folder / "m.gguf", files.small_model(layers=1, width=256, hidden=256, context=128))


def assert_llama_cpp_agrees(path):
    assert relative_error(llama_cpp_logits(path, tiny.TOKENS), tiny.logits(read_gguf(path))) < 0.05


@pytest.mark.parametrize("mix", [mix for mix in FILE_TYPES if mix.startswith(("IQ1", "IQ2", "IQ3"))])
def test_llama_cpp_runs_each_mix(source, tmp_path, mix):
    path = qcandle.convert(source, tmp_path, mix)
    assert read_gguf(path).metadata["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{mix}"]
    assert_llama_cpp_agrees(path)


def test_calibration_brings_the_same_types_closer(source, tmp_path):
    settings = {"quant": "IQ2_XS", "tensor_types": {"token_embd": "F32"}}
    plain = qcandle.convert(source, tmp_path / "a.gguf", **settings)
    better = qcandle.convert(source, tmp_path / "b.gguf", **settings, calibration_text=source.with_name("text.txt"))
    assert divergence(source, better) < 0.6 * divergence(source, plain)
    assert_llama_cpp_agrees(better)


def test_a_budget_below_q2_k_is_met_with_grid_types(source, tmp_path):
    path = qcandle.convert(source, tmp_path, bits=2.3, calibration_text=source.with_name("text.txt"))
    tensors = read_gguf(path).tensors.values()
    assert 2.2 < bits_per_weight(tensors) <= 2.3
    assert np.mean([isinstance(tensor.format, GridFormat) for tensor in tensors if tensor.rows > 1]) > 0.5
    assert_llama_cpp_agrees(path)
