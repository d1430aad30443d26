import numpy as np
import pytest

from qcandle.base.errors import SettingError
from qcandle.tasks.generation.sampler import Sampler, top_tokens
from qcandle.tasks.generation.settings import SamplingSettings

OPEN = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0}


def sampler(prompt_length=0, **changes):
    return Sampler(SamplingSettings().updated(OPEN | changes), prompt_length)


def distribution(sampler, logits):
    tokens, weights = sampler.candidates(logits)
    result = np.zeros(len(logits))
    result[slice(None) if tokens is None else tokens] = weights / weights.sum(dtype=float)
    return result


@pytest.mark.parametrize(("size", "spread"), [(100, 2), (5003, 0.5), (150_000, 1), (150_000, 4)])
def test_the_distribution_is_that_of_transformers(size, spread):
    import torch
    import transformers

    random = np.random.default_rng(size)
    for _ in range(12 if size < 10_000 else 5):
        logits = (spread * random.standard_normal(size)).astype(np.float32)
        history = [int(logits.argmax()), *random.integers(0, size, 30).tolist()]
        choices = {"temperature": [0.3, 1, 1.7], "top_k": [0, 0, 1, 40, 3000], "top_p": [1, 0.95, 0.3]}
        choices |= {"min_p": [0, 0, 0.05], "repeat_penalty": [1, 1.3]}
        chosen = {name: values[random.integers(len(values))] for name, values in choices.items()}
        scores = torch.tensor(logits[None], dtype=torch.float64)
        for processor in (
            transformers.RepetitionPenaltyLogitsProcessor(float(chosen["repeat_penalty"])),
            transformers.TemperatureLogitsWarper(float(chosen["temperature"])),
            transformers.TopKLogitsWarper(chosen["top_k"] or size),
            transformers.TopPLogitsWarper(chosen["top_p"]),
            transformers.MinPLogitsWarper(chosen["min_p"]),
        ):
            scores = processor(torch.tensor([history]), scores)
        ours = sampler(**chosen)
        ours.penalize(logits, history)
        assert np.abs(distribution(ours, logits) - scores.softmax(-1)[0].numpy()).sum() < 1e-4, chosen


@pytest.mark.parametrize("size", [12, 4100])  # one race, and heats
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(size, varied):
    logits = np.full(size, -6, np.float32)
    likely = np.linspace(0, size - 1, 6).astype(int)
    logits[likely] = [2, 0, 1, 0.5, -1, 1.5]
    draws = [
        sampler(seed=n).sample(logits.copy(), []) if varied == "seed" else sampler().sample(logits.copy(), [0] * n)
        for n in range(3000)
    ]
    shares = np.exp(logits[likely]) / np.exp(logits).sum()
    counts = np.bincount(draws, minlength=size)[likely]
    expected, observed = 3000 * np.append(shares, 1 - shares.sum()), np.append(counts, 3000 - counts.sum())
    assert ((observed - expected) ** 2 / expected).sum() < 22.5  # chi-squared, 6 degrees of freedom, p = 0.001


@pytest.mark.parametrize("changes", [{}, {"top_k": 40}, {"top_p": 0.9}, {"temperature": 1000}, {"top_p": 0}])
def test_a_forbidden_token_is_never_drawn(changes):
    logits = np.full(5000, -np.inf, np.float32)
    logits[[7, 4999]] = -300, -301
    assert {sampler(seed=seed, **changes).sample(logits.copy(), []) for seed in range(40)} <= {7, 4999}


def test_top_tokens_finds_those_past_the_grid_and_in_one_column():
    logits = np.zeros(5000, np.float32)
    logits[[3, 1027, 2051, 4999]] = 1, 2, 3, 4
    assert top_tokens(logits, 3).tolist() == [1027, 2051, 4999]


def test_penalties_count_the_answer_and_the_recent_window():
    logits = np.ones(5, np.float32)
    settings = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repeat_penalty": 2, "repeat_last_n": 1}
    sampler(prompt_length=1, logit_bias={4: 3}, **settings).penalize(logits, [0, 1, 1, 2])
    assert logits.tolist() == [1, 0, -0.25, 1, 4]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-1, float("nan"), float("inf"), "1", True)),
        *(("top_k", -2), ("top_k", 1.5), ("top_p", 1.1), ("min_p", -0.1), ("repeat_penalty", 0), ("seed", 0.5)),
        *(("max_tokens", -2), ("stop", ""), ("stop", [1]), ("logprobs", 21), ("json_schema", "{}"), ("temprature", 1)),
        ("logit_bias", {1: float("nan")}),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(SettingError, match=f"^{name} "):
        SamplingSettings().updated({name: value})


def test_defaults_come_from_the_model_unless_they_are_nonsense():
    values = {"temp": np.float32(0.6), "top_k": np.int32(20), "top_p": 7.0}
    settings = SamplingSettings.recommended({f"general.sampling.{key}": value for key, value in values.items()})
    assert settings == SamplingSettings(temperature=0.6, top_k=20)
