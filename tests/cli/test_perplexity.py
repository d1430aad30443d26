import json
import re
import subprocess
import tracemalloc

import numpy as np
import pytest

import qcandle
from qcandle.base import text_files
from qcandle.cli import main
from qcandle.loaders.gguf import read_gguf
from qcandle.measure import comparison, perplexity
from qcandle.text import chunks
from tests.support import files, oracles, tiny
from tests.support.scripted import random_model


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("".join(np.random.default_rng(0).choice(list("ab  cdé\nfgh"), 600)), "utf-8")
    return tmp_path / "text.txt"


@pytest.fixture
def model(tmp_path):
    return files.saved(tmp_path / "m.gguf", files.small_model())


def measure(capsys, *arguments):
    assert main(["perplexity", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_every_figure_follows_from_the_logits(tmp_path, model, text, capsys):
    import torch

    rounded = files.saved(tmp_path / "q.gguf", files.small_model(format="Q4_0"))
    result = measure(capsys, rounded, "-f", text, "--reference", model, "-c", 128, "--chunks", 3)
    ids = torch.tensor(qcandle.load_tokenizer(model).encode(text.read_text("utf-8"))[:384]).view(3, 128)
    ids[:, 0] = 1
    q, p = (
        torch.tensor(np.vstack([tiny.logits(read_gguf(path), row, "cpu")[64:-1] for row in ids.tolist()])).log_softmax(
            1
        )
        for path in (rounded, model)
    )
    losses, reference = (torch.nn.functional.nll_loss(x, ids[:, 65:].ravel(), reduction="none") for x in (q, p))
    divergences = torch.nn.functional.kl_div(q, p, reduction="none", log_target=True).sum(1)
    expected = {
        "tokens": 189,
        "perplexity": losses.mean().exp(),
        "perplexity_error": losses.mean().exp() * losses.std() / 189**0.5,
        "reference_perplexity": reference.mean().exp(),
        "kl_divergence": divergences.mean(),
        "kl_divergence_p99": divergences.quantile(0.99, interpolation="higher"),
        "top_token_agreement": (p.argmax(1) == q.argmax(1)).float().mean(),
    }
    assert {key: result[key] for key in expected} == pytest.approx({k: float(v) for k, v in expected.items()}, rel=2e-3)


@pytest.mark.parametrize("room", [1, 3 * 32 * 265 * 4, 1 << 30])
def test_several_models_get_the_figures_that_each_gets_alone(tmp_path, model, text, capsys, monkeypatch, room):
    paths = [files.saved(tmp_path / f"{name}.gguf", files.small_model(format=name)) for name in ("Q4_0", "Q8_0")]
    alone = [qcandle.perplexity(path, [text, text], reference=model, context=64, chunks=2) for path in paths]
    engines, score = [], perplexity.scored_logits

    def watched(engine, chunk):
        assert all(other is engine or other._closed for other in engines)  # one model is in memory at a time
        engines.append(engine)
        return score(engine, chunk)

    monkeypatch.setattr(comparison, "LOGITS_BYTES", room)
    monkeypatch.setattr(perplexity, "scored_logits", watched)
    arguments = [*paths, "-f", text, "-f", text, "--reference", model, "-c64", "--chunks=2"]
    assert measure(capsys, *arguments) == alone and len(engines) == 4 * 3
    assert main(["perplexity", *map(str, arguments)]) == 0
    rows = capsys.readouterr().out.splitlines()[1:3]
    assert all(f"{result['kl_divergence']:.5f}" in row for result, row in zip(alone, rows, strict=True))


def test_llama_perplexity_agrees(model, text, capsys):
    command = [oracles.llama_cpp_folder() / "build/bin/llama-perplexity", "-m", model, "-f", text]
    command += ["-c", "128", "-b", "128", "-t", "1"]
    logs = (subprocess.run(command, capture_output=True, text=True, check=True).stderr for _ in range(9))
    log = next(log for log in logs if "Final" in log)  # it can exit before its logging thread has written this
    expected = map(float, re.search(r"PPL = (\S+) \+/- (\S+)", log).groups())
    result = measure(capsys, model, "-f", text, "-c", 128)
    assert [result["perplexity"], result["perplexity_error"]] == pytest.approx(list(expected), rel=1e-3)


def test_a_checkpoint_is_an_unquantized_reference(tmp_path, text, capsys):
    folder = files.checkpoint(tmp_path / "checkpoint")
    exact = qcandle.convert(folder, tmp_path / "exact.gguf", "BF16")
    assert main(["perplexity", str(exact), f"-f{text}", f"--reference={folder}", "-c64"]) == 0
    assert re.search(r"mean +0.00000 .*percentile +0\n.*token +100.0%", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("source", ["SentencePiece", oracles.SMOL])
def test_a_text_read_in_pieces_has_the_tokens_of_the_whole(model, tmp_path, monkeypatch, source):
    monkeypatch.setattr(text_files, "_BLOCK", 61)
    words = ["ab", "a", "bab", " ", " ", "  ", "\n", "\r\n", "é", "12", "it's", ".", "x y", "城市\n城", "<s>"]
    text = "".join(np.random.default_rng(0).choice(words, 3000)) + " ab" * 9 + "."
    (tmp_path / "long.txt").write_bytes(b"\xef\xbb\xbf" + text.encode() + b"\n")
    tokenizer = qcandle.load_tokenizer(model if source == "SentencePiece" else source)
    expected = tokenizer.encode(text.replace("\r\n", "\n"), parse_special=False)
    assert list(chunks.read_tokens(tmp_path / "long.txt", tokenizer)) == expected


def test_memory_does_not_grow_with_the_text(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK", 1000)
    peaks = []
    for repeats in (500, 500, 8000):
        (tmp_path / "long.txt").write_text("ab cd " * repeats)
        tracemalloc.start()
        measure(capsys, model, "-f", tmp_path / "long.txt", "--reference", model, "-t", 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 100_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-f", "absent.txt"], "absent.txt does not exist"),
        (["-f", "."], "Cannot read ."),
        (["-f", "m.gguf"], "is not UTF-8 text"),
        (["-f", "short.txt"], "has 2 tokens, but a chunk takes 512"),
        (["-f", "text.txt", "--chunks=0"], "--chunks must be an integer from 1"),
        (["-f", "text.txt", "-c2"], "--context must be an integer from 3"),
        (["-f", "text.txt", "--reference=other.gguf"], "different tokens"),
        (["other.gguf", "-f", "text.txt"], "different tokens"),
    ],
)
def test_bad_input(tmp_path, model, text, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    random_model(tmp_path / "other.gguf")
    (tmp_path / "short.txt").write_text("ab")
    assert main(["perplexity", str(model), *arguments]) == 1
    output = capsys.readouterr()
    assert message in output.err and not output.out
