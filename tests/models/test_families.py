"""Each family against transformers, with a prompt longer than its window and its original context."""

import numpy as np
import pytest

from qcandle.converter.checkpoint import from_checkpoint
from qcandle.converter.writer import write_gguf
from qcandle.loaders.gguf import read_gguf
from qcandle.models import ARCHITECTURES
from tests.support import tiny
from tests.support.oracles import relative_error
from tests.support.variants import VARIANTS

LIMIT = 1e-2
CONTEXT = 128  # past the original context, so that LongRoPE takes its long factors


@pytest.mark.parametrize("device", tiny.BACKENDS)
@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_transformers(checkpoint, tmp_path, name, device):
    folder, expected = checkpoint(name)
    file = from_checkpoint(folder)
    write_gguf(tmp_path / "model.gguf", file.metadata, file.tensors)
    actual = tiny.logits(read_gguf(tmp_path / "model.gguf"), device=device, context=CONTEXT)
    assert relative_error(actual, expected) < LIMIT


@pytest.mark.parametrize(("name", "feature"), [(name, key) for name in VARIANTS for key in VARIANTS[name].switches])
def test_the_comparison_fails_without_the_feature(checkpoint, monkeypatch, name, feature):
    folder, expected = checkpoint(name)
    file = VARIANTS[name].switches[feature](folder, monkeypatch)
    assert relative_error(tiny.logits(file, context=CONTEXT), expected) > 2 * LIMIT


@pytest.mark.parametrize("device", tiny.NATIVE)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_quantized_weights_agree_with_the_numpy_backend(architecture, device):
    """The median leaves out the few tokens for which rounding chooses another expert."""
    file = tiny.tiny_model(architecture, "Q8_0", window=24)
    assert np.median(list(map(relative_error, tiny.logits(file, device=device), tiny.logits(file)))) < 0.04


def test_every_architecture_has_a_variant():
    tested = {variant.model_type for variant in VARIANTS.values()}
    assert [name for name, architecture in ARCHITECTURES.items() if not tested & set(architecture.model_types)] == []


def test_each_family_is_listed_under_its_own_name():
    assert [family.name for family in ARCHITECTURES.values()] == list(ARCHITECTURES)
