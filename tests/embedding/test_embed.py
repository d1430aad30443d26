"""`Model.embed` on all-MiniLM-L6-v2, against transformers and llama.cpp."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import qcandle
from qcandle import QcandleError
from tests.support import tiny
from tests.support.oracles import llama_cpp_folder, llama_cpp_module, relative_error
from tests.support.scripted import random_model

PROSE = (Path(__file__).parents[1] / "models" / "prose.txt").read_text()
TEXTS = [
    "",
    "a",
    "The cat sat on the mat.",
    "Déjà vu at the CAFÉ, 東京!",
    "def f(x): return x ** 2",
    *PROSE.splitlines(),
]


@pytest.fixture(scope="module")
def hidden(folder):
    """The function from a text to transformers' hidden states, cut at sentence-transformers' limit."""
    tokenizer, model = (kind.from_pretrained(folder) for kind in (transformers.AutoTokenizer, transformers.AutoModel))
    inputs = {"truncation": True, "max_length": 256, "return_tensors": "pt"}
    return torch.no_grad()(lambda text: model(**tokenizer(text, **inputs)).last_hidden_state[0].numpy())


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.parametrize("device", tiny.BACKENDS)
def test_each_text_is_close_to_transformers(path, hidden, device):
    with qcandle.load(path, device) as model:
        vectors = model.embed(TEXTS)
    assert vectors.dtype == np.float32 and np.linalg.norm(vectors, axis=1) == pytest.approx(1)
    assert cosines(vectors, np.array([hidden(text).mean(0) for text in TEXTS])).min() >= 0.998


def test_texts_are_packed_and_each_gets_the_bits_that_it_would_alone(model, monkeypatch):
    backend, steps = model._loaded.engine.backend, []
    monkeypatch.setattr(backend, "run", lambda batch, run=backend.run: steps.append(len(batch.tokens)) or run(batch))
    together = model.embed(iter(TEXTS[:5]))
    assert steps == [sum(len(model.tokenizer.encode(text)) for text in TEXTS[:5])]
    assert np.array_equal(together, [model.embed([text])[0] for text in TEXTS[:5]])
    assert model.embed([]).shape == (0, 384)


def test_other_poolings(model, hidden):
    (rows,) = model.embed([TEXTS[2]], pooling="none", normalize=False)
    assert relative_error(rows, hidden(TEXTS[2])) < 0.05
    for pooling, expected in (("cls", rows[0]), ("last", rows[-1]), ("mean", rows.mean(0))):
        assert np.array_equal(model.embed([TEXTS[2]], pooling, normalize=False)[0], expected)


def test_a_long_text_is_cut_with_a_warning(model, hidden, caplog):
    assert cosines(model.embed(["a", PROSE])[1:], hidden(PROSE).mean(0)[None]) >= 0.998
    assert "Text 1 has" in caplog.text and "256" in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.embed("one text"), "list of texts"),
        (lambda model: model.embed(["a", None]), "Text 1 is NoneType"),
        (lambda model: model.embed(["a"], pooling="max"), "pooling must be one of"),
        (lambda model: model.generate("a"), "embedding model"),
        (lambda model: model.logits([1]), "embedding model"),
    ],
)
def test_misuse_is_named(model, call, message):
    with pytest.raises(QcandleError, match=message):
        call(model)


def test_a_module_that_we_do_not_follow_is_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "dense")
    (copy / "modules.json").write_text(json.dumps([{"path": "2_Dense", "type": "sentence_transformers.models.Maxout"}]))
    with pytest.raises(QcandleError, match="Maxout module"):
        qcandle.convert(copy, tmp_path / "out.gguf")


def test_a_language_model_embeds_with_its_last_token_and_still_generates(tmp_path):
    with qcandle.load(random_model(tmp_path / "model.gguf", "qwen35"), "cpu") as model:
        output = model._loaded.engine.program.matrices[-1].dequantize()
        vector = model.embed(["Hello"], normalize=False)[0]
        assert relative_error(output @ vector, model.logits(list(b"Hello"))[-1]) < 1e-5


def test_files_go_both_ways_with_llama_cpp(folder, path, model, tmp_path):
    peer = llama_cpp_module().Llama(str(path), embedding=True, verbose=False)
    assert cosines(np.array([peer.embed(text) for text in TEXTS[1:6]]), model.embed(TEXTS[1:6])).min() >= 0.998
    peer.close()
    converter = [
        sys.executable,
        llama_cpp_folder() / "convert_hf_to_gguf.py",
        folder,
        "--outfile",
        tmp_path / "peer.gguf",
    ]
    subprocess.run(converter, check=True, capture_output=True)
    with qcandle.load(tmp_path / "peer.gguf", "cpu") as theirs:
        assert cosines(theirs.embed(TEXTS[:6]), model.embed(TEXTS[:6])).min() >= 0.998
