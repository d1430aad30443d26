"""Whole conversions of tiny models."""

import os

import numpy as np
import pytest

import qcandle
from qcandle import QcandleError
from qcandle.calibration import budget, stream, workers
from qcandle.calibration.named_program import named_program
from qcandle.calibration.samples import of_tokens
from qcandle.cli import main
from qcandle.kernels.reference import stateless
from qcandle.loaders.gguf import read_gguf
from qcandle.loaders.model_file import bits_per_weight
from qcandle.quant.formats import Q4_0, Q5_0, Q8_0
from qcandle.quant.tensor import Tensor
from tests.support import files, oracles, tiny

LETTERS = np.random.default_rng(0).choice(list("ab cdefghijkl"), 3000)
TOKENS = [1, *(3 + ord(letter) for letter in np.random.default_rng(1).choice(list("cdefghijkl"), 100))]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("".join(LETTERS))
    return tmp_path / "text.txt"


def source(tmp_path, architecture="llama", edits=None, **sizes):
    file = files.small_model(architecture, **{"context": 128} | sizes)
    for name, edit in (edits or {}).items():
        file.tensors[name] = Tensor.from_floats(edit(file.tensors[name].dequantize()))
    return files.saved(tmp_path / "source.gguf", file)


def divergence(original, path):
    return oracles.mean_divergence(*(tiny.logits(read_gguf(file), TOKENS) for file in (original, path)))


def types(path):
    return {name: tensor.format for name, tensor in read_gguf(path).tensors.items()}


@pytest.mark.parametrize("architecture", tiny.DECODERS)
def test_a_stream_feeds_the_output_matrix_what_the_engine_does(architecture):
    file, seen = tiny.tiny_model(architecture, window=40 if architecture == "gemma3" else None), []
    program, _ = named_program(file)
    with workers.start(2) as pool:
        chunks = of_tokens([tiny.TOKENS[::-1], tiny.TOKENS])
        stream.observe(program, chunks, pool, lambda pieces, x: seen.append(x), lambda share: None)
    logits = stateless.project(seen[-1][100:], program.ops[-1].projections[0], {})
    assert oracles.relative_error(logits, tiny.logits(file)) < 2e-3


@pytest.mark.parametrize("architecture", tiny.DECODERS)
def test_every_architecture_gets_closer_to_its_original(tmp_path, text, architecture):
    path, exact_table = source(tmp_path, architecture), {"token_embd": "F32"}
    plain = qcandle.convert(path, tmp_path / "plain.gguf", "Q4_0", tensor_types=exact_table)
    better = qcandle.convert(path, tmp_path / "better.gguf", "Q4_0", tensor_types=exact_table, calibration_text=text)
    assert types(better) == types(plain)
    assert divergence(path, better) < 0.7 * divergence(path, plain)


def test_tokens_that_the_original_does_not_follow_still_help(tmp_path, text, monkeypatch):
    monkeypatch.setattr("qcandle.calibration.layers.FOLLOWED", 512)
    path = source(tmp_path, width=256, hidden=512)
    few, many = (
        qcandle.convert(path, tmp_path / f"{count}.gguf", "Q4_0", calibration_text=text, calibration_tokens=count)
        for count in (512, 2560)
    )
    assert divergence(path, many) < 0.95 * divergence(path, few)


@pytest.mark.parametrize("name", ["attn_norm", "attn_q", "attn_v", "ffn_up"])
def test_a_tensor_of_zeros_is_survived(tmp_path, text, name):
    path = source(tmp_path, edits={f"blk.0.{name}.weight": np.zeros_like})
    plain = qcandle.convert(path, tmp_path / "plain.gguf", "Q4_0")
    better = qcandle.convert(path, tmp_path / "better.gguf", "Q4_0", calibration_text=text)
    assert divergence(path, better) < divergence(path, plain)


def test_k_quants_and_a_tied_embedding_run_in_llama_cpp(tmp_path, text):
    path = source(tmp_path, width=256, hidden=256, tied=True)
    plain = qcandle.convert(path, tmp_path / "plain.gguf", "Q3_K_M")
    better = qcandle.convert(path, tmp_path / "better.gguf", "Q3_K_M", calibration_text=text)
    assert divergence(path, better) < 0.5 * divergence(path, plain)
    expected, *others = (oracles.llama_cpp_logits(file, TOKENS) for file in (path, better, plain))
    assert oracles.mean_divergence(expected, others[0]) < 0.5 * oracles.mean_divergence(expected, others[1])


def test_an_expert_that_sees_no_token_is_still_quantized(tmp_path, text):
    edits = {"blk.0.ffn_gate_inp.weight": np.zeros_like}  # every token goes to the first two
    path = source(tmp_path, experts=4, edits=edits)
    result = read_gguf(qcandle.convert(path, tmp_path / "out.gguf", "Q5_0", calibration_text=text))
    for name in (f"blk.0.ffn_{kind}_exps.weight" for kind in ("gate", "up", "down")):
        ours, original = (file.tensors[name].dequantize()[3] for file in (result, read_gguf(path)))
        assert oracles.relative_error(ours, original) < 0.05


def test_the_seed_alone_decides_the_file(tmp_path, monkeypatch):
    path = source(tmp_path)

    def made(cache, **settings):
        monkeypatch.setattr("qcandle.base.cache.folder", lambda: tmp_path / cache)
        settings |= {"calibrate": True, "calibration_tokens": 1024, "overwrite": True}
        return qcandle.convert(path, tmp_path / "out.gguf", "Q4_0", **settings).read_bytes()

    first = made("a", seed=1, threads=1)
    assert made("b", seed=1, threads=3) == first and made("a", seed=2) != first
    monkeypatch.delattr("qcandle.calibration.corpus.generate")
    assert made("a", seed=1) == first  # from the cached text


@pytest.mark.parametrize("tied", [False, True])
def test_a_budget_is_kept_and_spent_where_it_matters(tmp_path, text, tied):
    quiet = {f"blk.0.{name}.weight": lambda values: values / 30 for name in ("attn_output", "ffn_down")}
    path = source(tmp_path, edits=quiet, tied=tied)
    uniform = qcandle.convert(path, tmp_path / "uniform.gguf", "Q5_0", calibration_text=text)
    size = uniform.stat().st_size
    fitted = qcandle.convert(path, tmp_path / "fitted.gguf", target_size=size, calibration_text=text)
    assert 0.97 * size < fitted.stat().st_size <= size
    chosen = types(fitted)
    assert chosen["blk.0.ffn_up.weight"].bits_per_weight < chosen["blk.1.ffn_up.weight"].bits_per_weight
    assert divergence(path, fitted) < divergence(path, uniform)


def test_bits_with_a_chosen_type_from_the_command_line(tmp_path, text, capsys):
    command = ["convert", str(source(tmp_path)), "--bits=5.6", "--tensor-type=attn_k=F16", f"-o{tmp_path}"]
    assert main([*command, f"--calibration-text={text}", "--dry-run"]) == 0
    planned = {row.split()[0]: row.split()[-3] for row in capsys.readouterr().out.splitlines()[1:-1]}
    assert main([*command, f"--calibration-text={text}"]) == 0
    tensors = read_gguf(tmp_path / "source-5.6bpw.gguf").tensors
    assert {name: tensor.format.name for name, tensor in tensors.items()} == planned
    assert 5.5 < bits_per_weight(tensors.values()) <= 5.6 and planned["blk.1.attn_k.weight"] == "F16"


def test_a_budget_covers_all_the_parts_of_a_split_file(tmp_path, text):
    settings = {"target_size": 110_000, "split_size": 9_000, "calibration_text": text}
    qcandle.convert(source(tmp_path), tmp_path / "parts" / "m.gguf", **settings)
    assert 105_000 < sum(part.stat().st_size for part in (tmp_path / "parts").iterdir()) <= 110_000


def test_allocation_takes_the_best_gain_that_fits():
    file = tiny.tiny_model()
    a, b = "blk.0.attn_q.weight", "blk.1.attn_q.weight"
    costs = {a: {Q4_0: 16.0, Q5_0: 4.0, Q8_0: 0.0}, b: {Q4_0: 1.0, Q5_0: 0.25, Q8_0: 0.0}}
    for expected in ((Q4_0, Q4_0), (Q5_0, Q4_0), (Q5_0, Q5_0), (Q8_0, Q4_0), (Q8_0, Q8_0)):
        room = sum(budget.size(file.tensors[a], format) for format in expected)
        assert budget.allocate(file, costs, room) == dict(zip((a, b), expected, strict=True))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_size": 1000}, r"at least [\d,]+ bytes, which is 4\.\d\d bits"),
        ({"target_size": "900MB"}, "must be an integer"),
        ({"bits": float("nan")}, "bits must be .* not nan"),
        ({"bits": 5, "target_size": 10**6}, "Give one of them"),
        ({"bits": 5, "quant": "Q4_0"}, "chooses the types itself"),
        ({"calibrate": True, "imatrix": "x"}, "Leave out --imatrix"),
        ({"calibrate": True, "seed": -1}, "seed must be .* not -1"),
        ({"calibrate": True, "calibration_tokens": 3}, "from 512"),
        ({"calibrate": True, "threads": 0}, "threads must be .* not 0"),
        ({"calibrate": True, "quant": "F16"}, "nothing to calibrate"),
        ({"seed": 1}, "Add --calibrate"),
        ({"calibration_text": "absent.txt"}, "absent.txt does not exist"),
        ({"calibration_text": os.devnull}, "has 1 tokens, but a chunk takes 128"),
        ({"calibration_text": 5}, "not a path"),
    ],
)
def test_bad_requests_write_nothing(tmp_path, settings, message):
    with pytest.raises(QcandleError, match=message):
        qcandle.convert(source(tmp_path), tmp_path / "out.gguf", **settings)
    assert os.listdir(tmp_path) == ["source.gguf"]


def test_outputs_and_memory_are_checked_before_any_work(tmp_path, text, monkeypatch):
    monkeypatch.delattr("qcandle.calibration.layers.quantize")
    path = source(tmp_path)
    with pytest.raises(QcandleError, match="exists"):
        qcandle.convert(path, text, calibrate=True)
    with pytest.raises(QcandleError, match="is the input"):
        qcandle.convert(path, text, calibration_text=text, overwrite=True)
    monkeypatch.setattr("qcandle.base.system.available_memory", lambda: 10**6)
    with pytest.raises(QcandleError, match=r"only 1 MB is free.*--calibration-tokens"):
        qcandle.convert(path, tmp_path / "out.gguf", calibrate=True)


@pytest.mark.parametrize(
    ("name", "factor", "message"),
    [
        ("blk.1.ffn_up.weight", np.nan, "blk.1.ffn_up.weight.*NaN"),
        ("blk.1.ffn_up.weight", 1e9, "blk.1.ffn_up.weight.*cannot hold"),
        ("blk.1.ffn_norm.weight", np.inf, "inputs of blk.1.ffn_gate.weight are not finite"),
    ],
)
def test_damaged_weights_are_named(tmp_path, text, name, factor, message):
    path = source(tmp_path, edits={name: lambda values: values * np.float32(factor)})
    with pytest.raises(QcandleError, match=message):
        qcandle.convert(path, tmp_path / "out.gguf", "Q4_0", calibration_text=text)
    assert sorted(os.listdir(tmp_path)) == ["source.gguf", "text.txt"]


def test_a_budget_treats_a_head_for_multi_token_prediction_as_a_layer(tmp_path, text):
    path = source(tmp_path, "qwen35", layers=3, settings={"nextn_predict_layers": 1})
    fitted = read_gguf(qcandle.convert(path, tmp_path / "fitted.gguf", bits=7.5, calibration_text=text)).tensors
    last, head = ([each for name, each in fitted.items() if name.startswith(f"blk.{layer}.")] for layer in (1, 2))
    assert abs(bits_per_weight(head) - bits_per_weight(last)) < 1.2 and bits_per_weight(head) > 5.5
