"""Every family gives the logits that release 027695f gave, from a checkpoint and from a GGUF as it wrote them."""

import numpy as np
import pytest

import qcandle
from tests.compatibility import stored
from tests.support.oracles import relative_error

HEADERS = stored.headers()
TOLERANCES = {"numpy": 3e-3, "cpu": 5e-3}  # another BLAS kernel alone moves Gemma 3 by 6e-4
QUANTIZED_TOLERANCES = TOLERANCES | {"cpu": 5e-2}  # the kernels round their inputs to int8


def error(path, device, name):
    """Random models as deep as the 27B ones amplify rounding along the text, so only its start is compared."""
    rows = slice(2 if "27b" in name else None)
    with qcandle.load(path, device=device, threads=1, context=128) as model, np.load(stored.LOGITS) as expected:
        return relative_error(stored.sample(model.logits(stored.TOKENS))[rows], expected[name][rows])


@pytest.mark.parametrize("device", TOLERANCES)
@pytest.mark.parametrize("name", HEADERS)
def test_a_gguf_of_each_family(name, device, tmp_path):
    path = stored.write_gguf(tmp_path / "model.gguf", HEADERS[name]["gguf"])
    assert error(path, device, f"{name} gguf") < TOLERANCES[device]


@pytest.mark.parametrize("name", HEADERS)
def test_a_checkpoint_of_each_family(name, tmp_path):
    folder = stored.write_checkpoint(tmp_path / "model", HEADERS[name]["checkpoint"])
    path = qcandle.convert(folder, tmp_path / "model.gguf", "F32", tokenizer=stored.MODEL)
    assert error(path, "numpy", f"{name} checkpoint") < TOLERANCES["numpy"]


@pytest.mark.parametrize("device", QUANTIZED_TOLERANCES)
def test_a_quantized_file(device):
    assert error(stored.MODEL, device, "tiny") < QUANTIZED_TOLERANCES[device]
