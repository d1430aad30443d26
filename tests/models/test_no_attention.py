"""A model that has no KV cache at all works in each command."""

import json

import pytest

from tests.support import files
from tests.support.commands import succeed
from tests.support.scripted import HELLO
from tests.support.serving import serving

GREEDY = ("--temperature", 0, "--max-tokens", 8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    file = files.small_model("mamba2", "Q8_0")
    file.metadata["tokenizer.chat_template"] = "{% for m in messages %}{{ m.content }} {% endfor %}"
    return files.saved(tmp_path_factory.mktemp("mamba") / "m.gguf", file)


def test_run_chat_and_serve_agree(model):
    text = succeed("run", model, "-p", HELLO[0]["content"] + " ", *GREEDY).strip()
    assert text and succeed("chat", model, "-p", HELLO[0]["content"], *GREEDY).strip() == text
    with serving(model) as server:
        for _ in range(2):  # the second may start from saved state
            _, reply, _ = server.fetch("/v1/chat/completions", {"messages": HELLO, "temperature": 0, "max_tokens": 8})
            assert json.loads(reply)["choices"][0]["message"]["content"].strip() == text


def test_measuring(model, tmp_path):
    (tmp_path / "prose.txt").write_text("The twelve cats slept in the sun.\n" * 10)
    assert "erplexity" in succeed("perplexity", model, "-f", tmp_path / "prose.txt", "-c", 64)
    assert "tokens/s" in succeed("bench", model, "-p", 8, "-n", 4, "--profile")
    memory = json.loads(succeed("inspect", model, "--json"))["memory"]
    assert (memory["kv_cache"], memory["recurrent_state"]) == (0, 2 * 4 * (3 * 320 + 256 * 16))
