"""Each family from a checkpoint and a chat to logits, against transformers."""

import numpy as np
import pytest

from qcandle.runtime.embedded import EmbeddedToken
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence
from tests.support import tiny
from tests.support.towers import FAMILIES, picture, user


def chat():
    """A wide image and a tall one side by side, and a small one later. It is longer than a step on the CPU."""
    first = user(picture(150, 70), picture(50, 131, 1), "\nWhich is wider?")
    return [first, {"role": "assistant", "content": "The first. " * 9}, user("And\n", picture(9, 14, 2), "this?")]


def error(logits, expected):
    return np.abs(logits - expected).max() / expected.std()


@pytest.mark.parametrize("device", tiny.BACKENDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_ids_and_logits_are_those_of_transformers(checkpoint, load, name, device):
    model, (ids, expected) = load(name, device), checkpoint(name).oracle(chat())
    prompt = model.generator.template.encode(chat())
    assert [None if isinstance(token, EmbeddedToken) else token for token in prompt] == ids
    assert error(model.engine.logits(prompt), expected) < 0.02


@pytest.mark.parametrize(
    ("name", "feature", "off"),
    [
        ("gemma3", "lookahead", 0),
        ("gemma4", "lookahead", 0),
        ("gemma4-unified", "lookahead", 0),
        ("qwen3.5", "axes", None),
    ],
)
def test_the_comparison_notices_a_missing_feature(checkpoint, load, name, feature, off):
    model = load(name, "numpy")
    for op in model.engine.program.ops:
        for holder in (op, getattr(op, "rope", None)):
            if hasattr(holder, feature):
                setattr(holder, feature, off)
    assert error(model.engine.logits(model.generator.template.encode(chat())), checkpoint(name).oracle(chat())[1]) > 0.2


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "gemma4-small", "qwen3.5"])
def test_logits_are_identical_however_the_prompt_is_split(load, name):
    model = load(name)
    engine, prompt = model.engine, model.generator.template.encode(chat())
    whole = engine.logits(prompt)
    for size in (1, 37):
        sequence, other, parts = Sequence(), Sequence(), []
        while (start := len(sequence.tokens)) < len(prompt):
            tokens = prompt[start : engine.inseparable(prompt, start + size).stop]
            parts.append(engine.step([Feed(other, [40]), Feed(sequence, tokens, len(tokens))])[1])
        np.testing.assert_array_equal(np.vstack(parts), whole)
