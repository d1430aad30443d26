"""Each command once, from end to end. These need no torch, so they also run under Wine and at the floors."""

import json

import numpy as np
import pytest

import qcandle
from tests.compatibility import stored
from tests.support.commands import attempt, succeed
from tests.support.oracles import relative_error
from tests.support.scripted import HELLO, scripted_model
from tests.support.serving import serving

PIECES = ["Café", " 日本", " 🙂"]
ANSWER = "".join(PIECES)
PROSE = "The café's twelve cats slept in the sun, and then in the shade.\n" * 40
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("smoke") / "my modèls 日本"
    path.mkdir()
    (path / "prose.txt").write_text(PROSE, "utf-8")
    return path


@pytest.fixture(scope="module")
def scripted(folder):
    return scripted_model(folder / "scripted.gguf", PIECES)


@pytest.fixture(scope="module")
def checkpoint(folder):
    return stored.write_checkpoint(folder / "checkpoint", stored.headers()["llama"]["checkpoint"])


@pytest.mark.parametrize(("quant", "calibrate", "tolerance"), [("BF16", False, 0.03), ("Q8_0", True, 0.08)])
def test_convert(checkpoint, folder, quant, calibrate, tolerance):
    output, calibration = folder / f"{quant}.gguf", ["--calibration-text", folder / "prose.txt"] * calibrate
    succeed("convert", checkpoint, "--tokenizer", stored.MODEL, "-q", quant, "-o", output, *calibration)
    assert quant in succeed("inspect", output)
    with qcandle.load(output, device="cpu", threads=2, context=128) as model, np.load(stored.LOGITS) as expected:
        assert relative_error(stored.sample(model.logits(stored.TOKENS)), expected["llama checkpoint"]) < tolerance


def test_chat_through_pipes(scripted):
    assert succeed("chat", scripted, stdin="Où est 東京?\r\n".encode()) == f"{ANSWER}\n"


def test_mapped_weights(scripted):
    assert succeed("run", scripted, "-p", "x", "--mmap") == f"{ANSWER}\n"


def test_a_schema(folder):
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    answer = succeed("chat", stored.MODEL, "-p", "Hello", "--json-schema", folder / "schema.json", "--seed", 0)
    assert json.loads(answer) in ({"ok": True}, {"ok": False})


def test_serve(scripted):
    with serving(scripted) as server:
        status, text, _ = server.fetch("/v1/chat/completions", {"messages": HELLO})
        assert (status, json.loads(text)["choices"][0]["message"]["content"]) == (200, ANSWER)
        _, text, _ = server.fetch("/v1/chat/completions", {"messages": HELLO, "stream": True})
        events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
        assert "".join(event["choices"][0]["delta"].get("content") or "" for event in events) == ANSWER
        assert "javascript" in server.fetch("/page/app.js")[2]["Content-Type"]
        assert max(server.metrics().values()) > 0
        code, _, messages = attempt("serve", scripted, "--port", server.port)
        assert code == 1 and str(server.port) in messages


def test_measuring(folder):
    assert "erplexity" in succeed("perplexity", stored.MODEL, "-f", folder / "prose.txt", "-c", 64)
    assert "tokens/s" in succeed("bench", stored.MODEL, "-p", 8, "-n", 4)


def test_the_cache(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("QCANDLE_CACHE", str(tmp_path))
    assert str(tmp_path) in succeed("info")
    succeed("run", checkpoint, "--tokenizer", stored.MODEL, "-p", "Hello", "--max-tokens", 2)
    assert "models/checkpoint" in succeed("cache")
    assert "checkpoint-Q8_0" in succeed("list")
    succeed("cache", "remove", "checkpoint")
    assert "models/" not in succeed("cache")
    succeed("cache", "clear")
    assert not succeed("cache")
