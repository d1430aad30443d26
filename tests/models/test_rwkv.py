"""The other forms in which RWKV is published. tests/support/families/rwkv.py has the usual ones."""

import importlib.resources
import json
import re
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import qcandle
from qcandle import QcandleError
from qcandle.converter.checkpoint import from_checkpoint
from qcandle.converter.source import open_source
from qcandle.converter.writer import write_gguf
from qcandle.quant.formats import Q8_0
from qcandle.quant.quantizer import quantize_rows
from qcandle.quant.tensor import Tensor
from tests.support import rwkv_oracle, tiny
from tests.support.commands import succeed
from tests.support.oracles import relative_error
from tests.support.serving import serving

FORMS = {
    **{f"the authors' {version}": (version, lambda v=version: rwkv_oracle.weights(v), None) for version in range(4, 8)},
    "fla-hub's first": (7, lambda: rwkv_oracle.as_fla(joined=True), rwkv_oracle.CONFIGS[7]),
    "6 with the config of 5": (6, lambda: rwkv_oracle.as_candle(6), rwkv_oracle.CONFIGS[5]),
}


@pytest.mark.parametrize("form", FORMS)
def test_checkpoints(tmp_path, form):
    version, tensors, config = FORMS[form]
    file = from_checkpoint(rwkv_oracle.save(tmp_path, tensors(), config, "RWKV-x-World.safetensors"))
    assert relative_error(tiny.logits(file), rwkv_oracle.logits(version)) < 1e-4


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("emb.weight", None, "emb.weight is missing"),
        ("blocks.1.att.x_a", None, r"blocks\.1\.att\.x_a.* is missing"),
        ("blocks.2.att.g1", np.ones(7, np.float32), "should be a matrix"),
        ("blocks.1.att.x_k", np.ones(7, np.float32), r"has shape \[7\]"),
        ("blocks.1.att.time_state", np.ones(7, np.float32), "no place for the tensor"),
        ("blocks.999999999.ln1.weight", np.ones(7, np.float32), r"blocks\.3\..* is missing"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(tmp_path, name, values, message):
    tensors = {key: each for key, each in (rwkv_oracle.weights(7) | {name: values}).items() if each is not None}
    with pytest.raises(QcandleError, match=message):
        from_checkpoint(rwkv_oracle.save(tmp_path, tensors))


def test_a_checkpoint_in_bfloat16(tmp_path):
    tensors = {name: values.astype(ml_dtypes.bfloat16) for name, values in rwkv_oracle.weights(7).items()}
    file = from_checkpoint(rwkv_oracle.save(tmp_path, tensors))
    assert file.tensors["blk.1.time_mix_a1.weight"].format.name == "BF16"
    assert relative_error(tiny.logits(file), rwkv_oracle.logits(7)) < 0.02


def test_the_first_forms_of_version_5_are_refused(tmp_path):
    by_head = re.compile("time_(decay|faaaa)")
    tensors = {name: each[:, 0] if by_head.search(name) else each for name, each in rwkv_oracle.weights(5).items()}
    with pytest.raises(QcandleError, match=r"RWKV 5\.0 and 5\.1"):
        from_checkpoint(rwkv_oracle.save(tmp_path, tensors))


def candle_file(path, version, rows=256):
    """candle quantizes every tensor with two axes, such as the bonus, and writes no metadata."""
    tensors = {}
    for name, values in rwkv_oracle.as_candle(version).items():
        values = (
            np.resize(values, (rows, values.shape[1]))
            if name.endswith(("embeddings.weight", "head.weight"))
            else values
        )
        quantized = values.ndim == 2 and Tensor.from_bytes(Q8_0, values.shape, quantize_rows(values, Q8_0))
        tensors[name] = quantized or Tensor.from_floats(values)
    write_gguf(path, {}, tensors)
    return path


@pytest.mark.parametrize("version", [5, 6])
def test_candles_quantized_files(tmp_path, version):
    path = candle_file(tmp_path / "world-q8_0.gguf", version)
    file = open_source(path)
    assert file.tensors["blk.0.time_mix_key.weight"].format is Q8_0
    assert relative_error(tiny.logits(file), rwkv_oracle.logits(version)) < 0.04
    (tmp_path / "config.json").write_text(json.dumps(rwkv_oracle.CONFIGS[5] | {"layer_norm_epsilon": 0.25}))
    assert open_source(path).metadata[f"rwkv{version}.attention.layer_norm_epsilon"] == 0.25


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A file of candle's, beside the start of the World vocabulary."""
    folder = tmp_path_factory.mktemp("world")
    vocabulary = importlib.resources.files(pytest.importorskip("rwkv")) / "rwkv_vocab_v20230424.txt"
    (folder / vocabulary.name).write_bytes(b"\n".join(vocabulary.read_bytes().split(b"\n")[:299]))
    return candle_file(folder / "world-q8_0.gguf", 6, rows=300)


def test_a_model_with_no_attention_is_inspected_and_measured(world):
    summary = succeed("inspect", world).splitlines()[-1]
    assert "205.8 kB for a sequence's recurrent state" in summary and "KV cache" not in summary
    assert "erplexity" in succeed("perplexity", world, "-f", Path(__file__).with_name("prose.txt"), "-c", 64)
    assert "linear attention" in succeed("bench", world, "-p", 8, "-n", 4, "-r", 1, "--profile")


def test_a_served_conversation_gives_the_answers_of_new_ones(world):
    """The server goes on from the state that it kept, and `lookup` rolls it back for each draft token that fails."""
    messages = []
    with serving(world) as server:
        for question in ("abcabcabcab", "And then?"):
            messages.append({"role": "user", "content": question})
            request = {"messages": messages, "temperature": 0, "max_tokens": 16}
            messages.append(json.loads(server.fetch("/v1/chat/completions", request)[1])["choices"][0]["message"])
    with qcandle.load(world, "cpu", lookup=True) as model:
        assert model.tokenizer.encode("Hi\n\n") == [ord("H") + 1, ord("i") + 1, 261]
        assert model.chat(messages[:3], temperature=0, max_tokens=16).text == messages[3]["content"] != ""


def test_llama_cpps_first_files_of_version_6(checkpoint):
    folder, expected = checkpoint("rwkv6")
    file, tensors = from_checkpoint(folder), {}
    for name, tensor in file.tensors.items():
        if "lerp_fused" in name:
            shares = zip("wkvrg", tensor.dequantize(), strict=True)
            tensors |= {name.replace("fused", each): Tensor.from_floats(share) for each, share in shares}
        else:
            tensors[name] = replace(tensor, shape=(1, 1, tensor.columns)) if "lerp" in name else tensor
    assert relative_error(tiny.logits(replace(file, tensors=tensors)), expected) < 1e-4
