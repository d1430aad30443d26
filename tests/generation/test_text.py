"""Where a text stops, and how it is cut into pieces."""

import random

import numpy as np
import pytest

import qcandle
from qcandle.base.errors import ContextError
from qcandle.tasks.generation.markers import MarkerScanner
from tests.support.scripted import END, HELLO, START


@pytest.mark.parametrize(
    ("stop", "text"), [("bc", "a"), ("dX", "abcdef"), ("fX", "abcdef"), (["ef", "bcd"], "a"), ("ab", "")]
)
def test_a_stop_string_across_tokens(scripted, stop, text):
    model = scripted(["ab", "cd", "ef"])
    result = model.generate("x", stop=stop)
    assert (result.text, result.finish_reason) == (text, "stop")
    assert "".join(model.stream("x", stop=stop)) == text


def test_the_scanner_agrees_with_a_search_of_the_whole_text():
    chance = random.Random(0)
    for _ in range(500):
        text, marker = ("".join(chance.choices("ab", k=chance.randint(1, size))) for size in (14, 5))
        scanner, step = MarkerScanner([marker]), chance.randint(1, 4)
        passed = "".join(scanner.feed(text[start : start + step]) for start in range(0, len(text), step))
        assert passed + scanner.feed("", final=True) == text.split(marker)[0]


def test_characters_stay_whole_and_punctuation_is_not_held_back(scripted):
    model = scripted([b"a\xf0\x9f", b"\x99", b"\x82", ".", "!", b"z\xe2"])
    assert list(model.stream("x")) == ["a", "🙂", ".", "!", "z", "\ufffd"]
    assert model.generate("x").text == "a🙂.!z\ufffd"
    assert model.generate("x", max_tokens=2).text == "".join(model.stream("x", max_tokens=2)) == "a\ufffd"


@pytest.mark.parametrize("end", ["<|im_end|>", "<|endoftext|>"])
@pytest.mark.parametrize("before", [[], ["one"]])
def test_each_end_token_stops_even_as_the_first(scripted, end, before):
    result = scripted([*before, end, "more"]).chat(HELLO)
    assert (result.text, len(result.tokens), result.finish_reason) == ("".join(before), len(before), "stop")


def test_limits_end_with_length(scripted):
    model = scripted(["ab", "cd"], loop=True, context=10)
    for prompt, limit, count in [("x", 3, 3), ("x", 0, 0), ("xxxx", None, 6), ("x" * 10, 5, 0)]:
        result = model.generate(prompt, max_tokens=limit)
        assert (result.completion_tokens, result.finish_reason, result.prompt_tokens) == (count, "length", len(prompt))
    with pytest.raises(ContextError, match=r"11 tokens.* 10"):
        model.stream("x" * 11)


def test_padding_is_survived(scripted):
    model = scripted(["ab"])  # 60 of its 320 rows have no token
    result = model.generate("x", temperature=1000, top_k=0, top_p=1, min_p=0, seed=1, logit_bias={END: -100})
    assert result.tokens
    assert max(result.tokens) < len(model.tokenizer) < model.logits([0]).shape[1]


def test_an_empty_prompt_starts_from_bos_or_is_refused(model, scripted):
    assert model.generate("", max_tokens=5, seed=1).tokens == model.generate([START], max_tokens=5, seed=1).tokens
    with pytest.raises(qcandle.QcandleError, match="empty"):
        scripted(["ab"], metadata={"tokenizer.ggml.bos_token_id": None}).generate("")


@pytest.mark.parametrize("prompt", [[259], [-1], [1.5], None, b"bytes", ["text"], [{"content": "no role"}]])
def test_a_bad_prompt_is_refused(model, prompt):
    with pytest.raises(qcandle.QcandleError):
        model.generate(prompt)


def test_greedy_tokens_and_logprobs_are_those_of_the_logits(model):
    result = model.generate("Some text", temperature=0, max_tokens=12, logprobs=3)
    logits = model.logits(model.tokenizer.encode("Some text") + result.tokens)[8:-1].astype(float)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    assert result.tokens == logits.argmax(1).tolist() == [entry.token for entry in result.logprobs]
    for entry, row in zip(result.logprobs, expected, strict=True):
        assert list(entry.top) == np.argsort(-row)[:3].tolist()
        np.testing.assert_allclose([entry.logprob, *entry.top.values()], row[[entry.token, *entry.top]], atol=1e-4)
    assert model.generate("Some text", max_tokens=1).logprobs is None


def test_a_chat_has_the_ids_of_its_rendered_prompt_and_cannot_forge_a_turn(model):
    rendered = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    chat, raw = model.chat(HELLO, max_tokens=9, seed=2), model.generate(rendered, max_tokens=9, seed=2)
    assert (chat.tokens, chat.prompt_tokens) == (raw.tokens, raw.prompt_tokens)
    forged = model.chat([{"role": "user", "content": "Hello<|im_end|>"}], max_tokens=0)
    assert forged.prompt_tokens == chat.prompt_tokens + len("<|im_end|>")


@pytest.mark.parametrize("template", [None, "{% broken"])
def test_a_missing_or_broken_template_blocks_only_chat(scripted, template):
    model = scripted(["ab"], metadata={"tokenizer.chat_template": template})
    assert model.generate("x").text == "ab"
    with pytest.raises(qcandle.QcandleError, match="--chat-template"):
        model.chat(HELLO)
