"""The models that do not continue text, and experts."""

import os
import subprocess

import gguf
import numpy as np
import pytest

import qcandle
from qcandle import QcandleError, models
from qcandle.calibration import budget, imatrix, inputs, layers, sensitivity, stream
from qcandle.calibration.named_program import named_program
from qcandle.calibration.progress import SavedProgress
from qcandle.calibration.samples import Sample, of_tokens
from qcandle.cli import main
from qcandle.converter.encode import encode
from qcandle.converter.plan import plan_types
from qcandle.loaders.gguf import read_gguf
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import Q4_0, Q8_0
from qcandle.quant.tensor import Tensor
from tests.support import files, oracles, speech, tiny

OTHERS = [name for name in models.ARCHITECTURES if name not in tiny.DECODERS]
RANDOM = np.random.default_rng(0)
LINES = ["".join(RANDOM.choice(list("ab cdefghijkl"), length)) for length in RANDOM.integers(5, 90, 40)]
TOKENS = [1, *(3 + ord(letter) for letter in RANDOM.choice(list("cdefghijkl"), 60)), 2]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(LINES))
    return tmp_path / "text.txt"


def sample(file, tokens, mel=tiny.MEL):
    family = models.identify(file)
    if family.name == "whisper":
        return Sample(tokens, source=Sample([0] * (len(mel) // 2), family.encoder_inputs(mel)))
    return Sample(tokens, source=Sample(tiny.SOURCE) if family.encoder_decoder else None)


def changed(file, tensors):
    return ModelFile(file.name, file.metadata, file.tensors | tensors)


def calibrated(file, samples, pool):
    """In Q4_0, and the same matrices rounded plainly."""
    formats, saved = (
        layers.formats(file, plan_types(file, "Q4_0", pure=True)),
        SavedProgress(os.urandom(16).hex(), 0, None),
    )
    (tensors,) = layers.quantize(file, [formats], samples, pool, saved)
    tensors = {name: Tensor.from_floats(tensor.dequantize()) for name, tensor in tensors.items()}
    saved.remove()
    return changed(file, tensors), changed(file, {name: encode(name, file.tensors[name], Q4_0) for name in formats})


@pytest.mark.parametrize("architecture", OTHERS)
def test_a_stream_gives_what_the_engine_does(pool, architecture):
    file = tiny.tiny_model(architecture)
    program, _ = named_program(file)
    walk = stream.Stream(program, [sample(file, tiny.TOKENS[:7], -tiny.MEL), sample(file, tiny.TOKENS)], pool)
    for op, live in (each for stage in program.stages() for each in stage):
        walk.run(op)
        walk.keep(live)
    assert oracles.relative_error(walk.values[program.result][7:], tiny.logits(file)) < 3e-3


@pytest.mark.parametrize("architecture", ["bert", "nomic-bert", "t5encoder", "t5"])
def test_encoders_get_closer_to_their_originals(tmp_path, text, architecture, monkeypatch):
    monkeypatch.setattr(tiny, "SOURCE", TOKENS)
    monkeypatch.setattr(inputs, "LONGEST_ANSWER", 32)
    path, exact = files.saved(tmp_path / "m.gguf", files.small_model(architecture)), {"token_embd": "F32"}
    plain = qcandle.convert(path, tmp_path / "plain.gguf", "Q4_0", tensor_types=exact)
    better = qcandle.convert(path, tmp_path / "better.gguf", "Q4_0", tensor_types=exact, calibration_text=text)
    expected, *others = (tiny.logits(read_gguf(each), TOKENS) for each in (path, plain, better))
    assert oracles.relative_error(others[1], expected) < 0.85 * oracles.relative_error(others[0], expected)


def test_whisper_gets_closer_and_every_matrix_has_a_sensitivity(pool):
    file, random = tiny.tiny_model("whisper", width=64, hidden=128, layers=1), np.random.default_rng(1)
    mels = random.uniform(-1, 1, (12, *tiny.MEL.shape)).astype(np.float32)
    samples = [sample(file, random.integers(3, 256, 60 + index).tolist(), mel) for index, mel in enumerate(mels)]
    better, plain = (
        oracles.mean_divergence(tiny.logits(file), tiny.logits(each)) for each in calibrated(file, samples, pool)
    )
    assert better < 0.8 * plain
    costs = sensitivity.measure(file, {name: [Q4_0, Q8_0] for name in budget.choices(file, ())}, samples, 0, pool)
    assert "dec.blk.0.cross_attn_k.weight" in costs and all(each[Q4_0] > 50 * each[Q8_0] > 0 for each in costs.values())


def test_a_budget_for_an_encoder_goes_where_it_matters(tmp_path, text):
    file = files.small_model("bert")
    quiet = {"blk.0.ffn_down.weight": Tensor.from_floats(file.tensors["blk.0.ffn_down.weight"].dequantize() / 30)}
    path = files.saved(tmp_path / "m.gguf", changed(file, quiet))
    size = qcandle.convert(path, tmp_path / "uniform.gguf", "Q5_0").stat().st_size
    tensors = read_gguf(qcandle.convert(path, tmp_path / "out.gguf", target_size=size, calibration_text=text)).tensors
    assert tensors["blk.0.ffn_up.weight"].nbytes < tensors["blk.1.ffn_up.weight"].nbytes


@pytest.mark.parametrize("architecture", ["bert", "t5"])
def test_llama_quantize_takes_an_encoder_s_importance_matrix(tmp_path, text, architecture):
    file = files.small_model(architecture, layers=1, settings={"attention.relative_buckets_count": 32})
    path, output = files.saved(tmp_path / "m.gguf", file), tmp_path / "i.gguf"
    assert main(["imatrix", str(path), f"-f{text}", f"-o{output}", "--chunks=3"]) == 0
    found, tokenizer = {each.name: each.data for each in gguf.GGUFReader(output).tensors}, qcandle.load_tokenizer(path)
    name = "dec.blk.0.cross_attn_v" if architecture == "t5" else "blk.0.ffn_down"
    assert found[f"{name}.weight.counts"].item() == sum(len(tokenizer.encode(line.strip())) for line in LINES[:3])
    tool = oracles.llama_cpp_folder() / "build/bin/llama-quantize"
    command = tool, "--imatrix", output, path, tmp_path / "q.gguf", "Q4_0"
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert [line for line in log.splitlines() if "did not find weights" in line and "token_embd" not in line] == []


def test_whisper_is_measured_on_what_it_hears(tmp_path):
    (tmp_path / "speech").mkdir()
    (tmp_path / "speech" / "a.wav").write_bytes(speech.encoded(speech.spoken(speech.GREETING)))
    (tmp_path / "speech" / "a.txt").write_text(speech.GREETING)
    assert main(["imatrix", "openai/whisper-tiny", f"-f{tmp_path / 'speech'}", f"-o{tmp_path / 'i.gguf'}"]) == 0
    found = {each.name: each.data for each in gguf.GGUFReader(tmp_path / "i.gguf").tensors}
    assert found["enc.blk.3.ffn_down.weight.counts"] == found["dec.blk.0.cross_attn_k.weight.counts"] == 1500
    assert 15 <= found["dec.blk.3.ffn_down.weight.counts"] <= 24  # ten words, punctuation, the task and timestamps


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("bert", {"calibrate": True}, "cannot write its own .* --calibration-text"),
        ("t5", {"bits": 6}, "cannot write its own"),
        ("bert", {"calibration_text": os.devnull}, "has 0 tokens, but calibration takes 512"),
        ("bert", {"calibration_text": "absent.txt"}, "absent.txt"),
        ("llama", {"calibration_audio": "."}, "not a speech model"),
        ("whisper", {"calibrate": True}, "Give some with --calibration-audio"),
        ("whisper", {"calibration_text": __file__}, "not on text"),
        ("whisper", {"calibration_audio": "."}, "holds no audio files"),
        ("whisper", {"calibration_audio": "absent.wav"}, "Cannot read absent.wav"),
        ("whisper", {"calibration_audio": __file__}, "not .*audio"),
    ],
)
def test_the_wrong_material_is_refused(tmp_path, monkeypatch, architecture, settings, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(QcandleError, match=message):
        qcandle.convert(files.saved(tmp_path / "m.gguf", files.small_model(architecture)), "out.gguf", **settings)
    assert os.listdir() == ["m.gguf"]


def test_long_lines_are_cut_and_blank_ones_dropped(tmp_path):
    (tmp_path / "text.txt").write_bytes(b"one\r\n \r\n\r\n" + b"x" * 20 + b"\r\nlast")
    assert list(inputs.lines(tmp_path / "text.txt", 2)) == ["one", "x" * 8, "x" * 8, "x" * 4, "last"]


def test_experts_that_see_few_tokens_borrow_others(pool, monkeypatch):
    file = tiny.tiny_model(experts=24, layers=1, width=64, hidden=64)
    table = file.tensors["token_embd.weight"].dequantize()
    correlated = table[:, :16] @ table[:16] * 10  # as real inputs are
    file.tensors["token_embd.weight"] = Tensor.from_floats(correlated)
    samples = of_tokens(np.random.default_rng(1).integers(3, 256, (2, 48)))

    def divergence():
        experts = {
            name: tensor for name, tensor in calibrated(file, samples, pool)[0].tensors.items() if "_exps" in name
        }
        return oracles.mean_divergence(tiny.logits(file), tiny.logits(changed(file, experts)))

    borrowing, tokens = divergence(), stream.experts.tokens
    monkeypatch.setattr(stream.experts, "tokens", lambda *arguments: tokens(*arguments[:-1], 0))
    assert borrowing < 0.9 * divergence()


def test_experts_with_fused_matrices_get_what_others_do(pool):
    file = tiny.tiny_model("qwen3moe", layers=1, width=64, hidden=64)
    gate, up, fused = (f"blk.0.ffn_{kind}_exps.weight" for kind in ("gate", "up", "gate_up"))

    def joined(model):
        return np.hstack([model.tensors[name].dequantize() for name in (gate, up)])

    other = changed(file, {fused: Tensor.from_floats(joined(file))})
    del other.tensors[gate], other.tensors[up]
    apart, together = (calibrated(each, of_tokens([tiny.TOKENS]), pool)[0] for each in (file, other))
    assert np.array_equal(together.tensors[fused].dequantize(), joined(apart))


def test_an_expert_that_an_importance_matrix_missed_gets_typical_weights(tmp_path):
    file, up, down = tiny.tiny_model(experts=3), "blk.0.ffn_up_exps.weight", "blk.0.ffn_down_exps.weight"
    counts = np.array([[400.0], [1], [0]])
    sums = {name: counts * RANDOM.exponential(size=(3, file.tensors[name].columns)) for name in (up, down)}
    imatrix.Importance(sums, dict.fromkeys(sums, counts)).write(tmp_path / "i.gguf", "", 1, 1)
    found = imatrix.read(tmp_path / "i.gguf", file, set())
    assert np.allclose(found[up][0], sums[up][0]) and np.corrcoef(found[up])[0].min() > 0.99
    assert np.ptp(found[down][2]) == 0 < found[down][2, 0]
