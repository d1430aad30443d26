import subprocess
import sys

import pytest

import qcandle
from tests.support.scripted import HELLO, scripted_model


def test_the_public_surface(tmp_path):
    assert all(callable(getattr(qcandle, name)) for name in qcandle.__all__)
    with qcandle.load(scripted_model(tmp_path / "model.gguf", ["Hi", " there"])) as model:
        public = {name for name in dir(model) if not name.startswith("_")}
        assert public == {
            "achat",
            "aevents",
            "agenerate",
            "astream",
            "chat",
            "close",
            "context",
            "embed",
            "events",
            "generate",
            "generate_batch",
            "logits",
            "render",
            "rerank",
            "score",
            "stream",
            "tokenizer",
            "transcribe",
        }
        assert model.chat(HELLO).text == "".join(model.stream(HELLO)) == "Hi there"
        assert qcandle.load_tokenizer(tmp_path / "model.gguf").encode("é") == model.tokenizer.encode("é") == [195, 169]


def test_run_imports_nothing_heavy(tmp_path):
    script = "import sys; from qcandle.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "run", scripted_model(tmp_path / "model.gguf", ["Hi"]), "-p", "x"]
    text, *modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert text == "Hi"
    assert not {"gguf", "huggingface_hub", "rich", "jinja2", "prompt_toolkit", "llguidance", "torch"} & set(modules)


def test_a_file_without_a_tokenizer_gives_logits_and_takes_one(tmp_path):
    whole = scripted_model(tmp_path / "whole.gguf", ["Hi"])
    bare = scripted_model(tmp_path / "bare.gguf", ["Hi"], metadata={"tokenizer.ggml.tokens": None})
    with qcandle.load(bare) as model:
        assert model.logits([0])[0].argmax() == 259
        with pytest.raises(qcandle.QcandleError, match="--tokenizer"):
            model.generate("x")
    with qcandle.load(bare, tokenizer=whole) as model:
        assert model.generate("x").text == "Hi"


@pytest.mark.parametrize("option", [{"threads": 0}, {"context": -1}, {"parallel": 0}, {"device": "abacus"}])
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(qcandle.QcandleError, match=next(iter(option))):
        qcandle.load(scripted_model(tmp_path / "model.gguf", []), **option)
