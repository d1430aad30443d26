"""Whole models on WebGPU: in CI, on lavapipe."""

import numpy as np
import pytest

import qcandle
from qcandle.models import ARCHITECTURES
from tests.support import tiny, webgpu
from tests.support.oracles import SMOL, relative_error


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_family_agrees_with_the_numpy_backend(monkeypatch, architecture):
    webgpu.use(monkeypatch)
    monkeypatch.setattr(tiny, "SOURCE", tiny.SOURCE[:20])
    monkeypatch.setattr(tiny, "MEL", tiny.MEL[:40])
    file = tiny.tiny_model(architecture, "F16", window=12)
    actual, expected = (tiny.logits(file, tiny.TOKENS[:20], device) for device in ("webgpu", "numpy"))
    assert np.max(list(map(relative_error, actual, expected))) < 5e-3


def test_a_real_model_chats():
    webgpu.device()
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    with qcandle.load(SMOL, "webgpu") as model:
        assert "Paris" in model.chat(messages, temperature=0, max_tokens=7).text
