import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import qcandle
from qcandle import QcandleError
from qcandle.cli import main
from qcandle.loaders.gguf import read_gguf
from qcandle.quant.formats import Q4_0
from qcandle.quant.quantizer import quantize_rows
from qcandle.quant.tensor import Tensor
from tests.support import files, oracles

UP = "blk.1.ffn_up.weight"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("".join(np.random.default_rng(0).choice(list("ab cdefghijkl"), 400)))
    return tmp_path / "text.txt"


def model(tmp_path, *args, **sizes):
    return files.saved(tmp_path / "m.gguf", files.small_model(*args, **sizes))


def measured(path, text, *options):
    output = path.with_name("ours.gguf")
    assert main(["imatrix", str(path), f"-f{text}", f"-o{output}", "-c128", *options]) == 0
    return output


def tensors(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def tool(name, *arguments):
    command = [oracles.llama_cpp_folder() / "build/bin" / name, *arguments]
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stderr


def dat(path, entries):
    body = b"".join(
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 3, len(values)) + np.float32(values).tobytes()
        for name, values in entries.items()
    )
    path.write_bytes(struct.pack("<i", len(entries)) + body)
    return path


def test_the_first_matrix_sees_the_normalized_embeddings(tmp_path, text, monkeypatch):
    monkeypatch.setattr("qcandle.cli.imatrix.TOKENS", 128)  # so that several passes add up
    path = model(tmp_path, "phi3")  # its fused matrices must count once
    result, weights = tensors(measured(path, text, "--chunks=2")), tensors(path)
    ids = qcandle.load_tokenizer(path).encode(text.read_text())[:256]
    x = weights["token_embd.weight"][[*ids[:128], 1, *ids[129:]]]
    x = x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-5) * weights["blk.0.attn_norm.weight"]
    assert np.allclose(result["blk.0.attn_qkv.weight.in_sum2"], np.square(x).sum(0), rtol=1e-4)
    assert result["blk.0.attn_qkv.weight.counts"].item() == 256


@pytest.mark.parametrize("experts", [None, 4])
def test_llama_cpp_measures_the_same_and_takes_ours(tmp_path, text, experts):
    path = model(tmp_path, experts=experts)
    ours, theirs = measured(path, text), tmp_path / "theirs.gguf"
    tool("llama-imatrix", "-m", path, "-f", text, "-o", theirs, "-c", 128, "-b", 128, "-t", 1, "--process-output")
    found, expected = tensors(ours), tensors(theirs)
    assert found.keys() == {name for name in expected if name.endswith((".in_sum2", ".counts"))}
    assert max(oracles.relative_error(found[name].ravel(), expected[name].ravel()) for name in found) < 0.02
    log = tool("llama-quantize", "--imatrix", ours, path, tmp_path / "q.gguf", "Q4_0", 1)
    assert "did not find weights for token_embd" in log and "did not find weights for blk" not in log


def test_both_of_llama_cpps_formats_give_one_result(tmp_path, text):
    path, results = model(tmp_path), []
    for name, format in (("i.gguf", "gguf"), ("i.dat", "dat")):
        options = "-c", 128, "-b", 128, "-t", 1, "--output-format", format
        tool("llama-imatrix", "-m", path, "-f", text, "-o", tmp_path / name, *options)
        results.append(qcandle.convert(path, tmp_path / f"{format}.gguf", "Q4_0", imatrix=tmp_path / name))
    results.append(qcandle.convert(path, tmp_path / "plain.gguf", "Q4_0"))
    new, old, plain = (read_gguf(result).tensors[UP].dequantize() for result in results)
    assert np.mean(new == old) > 0.99 and np.mean(new == plain) < 0.9


def test_each_expert_gets_its_own_weights(tmp_path, text):
    path, name = model(tmp_path, experts=4), "blk.1.ffn_down_exps.weight"
    imatrix = measured(path, text)
    result = tensors(qcandle.convert(path, tmp_path / "q.gguf", "Q4_0", imatrix=imatrix))[name]
    for data, values, sums in zip(result, tensors(path)[name], tensors(imatrix)[f"{name}.in_sum2"], strict=True):
        assert np.array_equal(data, quantize_rows(values, Q4_0, sums))


@pytest.mark.parametrize("name", ["output.weight", "token_embd.weight"], ids=["untied", "tied"])
def test_an_output_matrix_without_weights_is_most_exact_where_the_last_norm_is_large(tmp_path, name):
    file, norm = files.small_model(), np.where(np.arange(64) % 32, 1, 30)
    file.tensors["output_norm.weight"] = Tensor.from_floats(norm)
    file.tensors[name] = file.tensors.pop("output.weight")
    path = files.saved(tmp_path / "m.gguf", file)

    def error(entries):
        imatrix = dat(tmp_path / "i.dat", {UP: [1] * 64} | entries)
        result = qcandle.convert(path, tmp_path / f"{len(entries)}.gguf", tensor_types={name: "Q4_0"}, imatrix=imatrix)
        return np.square((read_gguf(result).tensors[name].dequantize() - file.tensors[name].dequantize()) * norm).sum()

    assert error({}) < 0.5 * error({name: [1] * 64})


def test_the_quantize_script_takes_a_dat_file_and_changes_types_as_llama_cpp_does(tmp_path):
    path, weights = model(tmp_path, layers=8), np.arange(64, dtype=np.float32) ** 2
    imatrix = dat(tmp_path / "i.dat", {UP: weights, "blk.2.ffn_up.weight": weights})
    script = Path(__file__).parents[2] / "convert" / "quantize.py"
    command = sys.executable, script, "--imatrix", imatrix, "--exclude-weights", "blk.2", path, tmp_path / "q.gguf", "2"
    assert "lacks 54 matrices" in subprocess.run(command, check=True, capture_output=True, text=True).stderr
    result, original = tensors(tmp_path / "q.gguf"), tensors(path)
    for name, used in ((UP, weights), ("blk.2.ffn_up.weight", None)):
        assert np.array_equal(result[name], quantize_rows(original[name], Q4_0, used))
    assert read_gguf(tmp_path / "q.gguf").tensors["blk.0.ffn_down.weight"].format.name == "Q4_1"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: dat(path, {UP: [1] * 32}), "32 values for blk.1.ffn_up.weight, but .* needs 64"),
        (lambda path: dat(path, {UP: [np.nan] * 64}), "non-finite"),
        (lambda path: dat(path, {UP: [-1] * 64}), "negative"),
        (lambda path: dat(path, {"other": [1]}), "no importance weights"),
        (lambda path: files.saved(path, files.small_model()), "no importance weights"),
        (lambda path: path.write_bytes(dat(path, {UP: [1] * 64}).read_bytes()[:-9]), "cut off"),
        (lambda path: path.write_text("Some prose."), "not an importance matrix"),
        (lambda path: None, "Cannot read"),
    ],
)
def test_bad_files_are_refused(tmp_path, make, message):
    make(tmp_path / "bad")
    with pytest.raises(QcandleError, match=message):
        qcandle.convert(model(tmp_path), tmp_path / "q.gguf", imatrix=tmp_path / "bad")


def test_the_command_replaces_nothing_by_accident(tmp_path, text, capsys):
    path = model(tmp_path)
    for output, flags, message in ((measured(path, text), [], "exists"), (path, ["--force"], "is the input")):
        assert main(["imatrix", str(path), f"-f{text}", f"-o{output}", *flags]) == 1
        assert message in capsys.readouterr().err
