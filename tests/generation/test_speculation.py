import random
from types import SimpleNamespace

import pytest

import qcandle
from qcandle.tasks.generation.drafters import Drafter, DraftToken, Lookup
from qcandle.tasks.generation.speculation import Speculator
from tests.support.scripted import eager, random_model, record_steps, scripted_model

SETTINGS = [
    {"temperature": 0},
    {"seed": 1},
    {"seed": 2, "temperature": 0.3, "top_k": 0, "repeat_penalty": 1.1, "frequency_penalty": 0.1},
    {"seed": 3, "json_schema": {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 9}},
]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("drafter", ["lookup", "itself", "another", "both"])
def test_the_text_is_that_of_plain_decoding(load, model, random_path, tmp_path, settings, drafter):
    another = random_model(tmp_path / "draft.gguf", seed=1, layers=1, context=100)  # its context ends first
    draft = {"lookup": None, "itself": random_path}.get(drafter, another)
    fast = eager(load(random_path, lookup=drafter in ("lookup", "both"), draft=draft))
    steps = record_steps(fast)
    for prompt in ["north, south, north, south", "north, south, east"]:
        expected, actual = (each.generate(prompt, max_tokens=90, logprobs=0, **settings) for each in (model, fast))
        assert (actual.tokens, actual.text, actual.logprobs) == (expected.tokens, expected.text, expected.logprobs)
    assert sum(1 < step[0] <= 7 for step in steps) > 3
    if drafter == "itself" and "json_schema" not in settings:  # it draws with the same noise, so it is always right
        assert len(steps) < 45


def test_draft_tokens_do_not_run_past_a_stop_or_a_limit(load, tmp_path):
    model = eager(load(scripted_model(tmp_path / "loop.gguf", list("abcdefgh"), loop=True, context=50), lookup=True))
    assert model.generate("abcdefgh", stop="gha").text == "abcdef"
    assert model.generate("abcdefgh", max_tokens=11).text == "abcdefghabc"
    steps = record_steps(model)
    assert model.generate("abcdefgh").text == ("abcdefgh" * 6)[:42]
    assert len(steps) < 12


def test_lookup_follows_the_longest_match():
    def drafted(text):
        draft = Lookup().draft(SimpleNamespace(tokens=list(text.encode()), source=None))
        return bytes(each.token for each, _ in zip(draft, range(5), strict=False))

    assert drafted("the red fox, a bad dog, the red") == b" fox,"
    assert drafted("abab") == b"ababa"
    assert drafted("abc") == b""


def test_a_draft_with_other_tokens_is_refused(load, random_path, tmp_path):
    other = random_model(tmp_path / "other.gguf", metadata={"tokenizer.ggml.tokens": list(map(str, range(259)))})
    with pytest.raises(qcandle.QcandleError, match="tokens differ"):
        load(random_path, draft=other)


def simulated_speedup(accuracy, draft_cost, step_cost, load=lambda position: 1, length=1000):
    """Against a simulated clock on which a plain step takes 1. The right token is always 0."""
    chance, now = random.Random(0), 0.0

    class Simulated(Drafter):
        def draft(self, job):
            nonlocal now
            while True:
                now += draft_cost
                yield DraftToken(int(chance.random() >= accuracy(len(tokens))), 0.9, 0.9)

    speculator, tokens = Speculator([Simulated()], lambda: now), []
    while len(tokens) < length:
        draft = speculator.draft(SimpleNamespace(tokens=tokens, room=100), 100)
        now += step_cost(1 + len(draft)) * load(len(tokens))
        produced = [0] * ([*draft, 1].index(1) + 1)
        speculator.observe(len(draft), produced)
        tokens += produced
    return len(tokens) / now


def in_fours(tokens):
    return 1 if tokens == 1 else 0.4 + 0.8 * -(-tokens // 4)


@pytest.mark.parametrize("accuracy", [0, 0.2, 0.5, 0.9])
@pytest.mark.parametrize("draft_cost", [0, 0.12, 1])
@pytest.mark.parametrize("step_cost", [in_fours, lambda tokens: tokens])
def test_speculation_never_costs_two_percent(accuracy, draft_cost, step_cost):
    assert simulated_speedup(lambda position: accuracy, draft_cost, step_cost) > 0.98


@pytest.mark.parametrize(("accuracy", "draft_cost"), [(0.95, 0), (0.6, 0), (0.8, 0.12)])
def test_the_draft_length_comes_near_the_best_fixed_one(accuracy, draft_cost):
    best = max(sum(accuracy**n for n in range(k + 1)) / (in_fours(k + 1) + k * draft_cost) for k in range(16))
    assert simulated_speedup(lambda position: accuracy, draft_cost, in_fours) > 0.85 * best


def test_drafting_resumes_when_it_starts_to_pay():
    assert simulated_speedup(lambda position: 0.95 * (position > 300), 0.12, in_fours) > 1.3


@pytest.mark.parametrize("accuracy", [0, 0.3])
def test_a_short_text_loses_two_percent_at_most_even_to_confident_drafts(accuracy):
    assert simulated_speedup(lambda position: accuracy, 0, lambda tokens: 0.5 + tokens / 2, length=128) > 0.98


def test_a_stall_while_plain_steps_are_timed_does_not_make_verifying_look_free():
    speedup = simulated_speedup(lambda position: 0.3, 0, lambda tokens: tokens, lambda at: 3 if at < 2 else 1, 200)
    assert speedup > 0.96 * 200 / 204
