import json

import numpy as np
import pytest

from qcandle.cli import main
from qcandle.quant.formats import IQ2_XXS
from qcandle.quant.tensor import Tensor
from tests.support import files
from tests.support.blocks import random_tensor


@pytest.fixture
def inspect(capsys):
    def inspect(*arguments):
        code, captured = main(["inspect", *map(str, arguments)]), capsys.readouterr()
        return captured.err if code else json.loads(captured.out) if "--json" in arguments else captured.out

    return inspect


def test_memory_counts_the_weights_and_the_cache(tmp_path, inspect):
    model = files.small_model(format="Q8_0", hidden=256)
    model.tensors["blk.0.ffn_down.weight"] = random_tensor(IQ2_XXS, (64, 256))
    facts = inspect(files.saved(tmp_path / "m.gguf", model), "--json")
    assert facts["types"]["IQ2_XXS"] == {"tensors": 1, "parameters": 16384, "bytes": 4224, "bits_per_weight": 2.0625}
    cache = 2 * 512 * 2 * 2 * 16 * 2  # layers, positions, keys and values, heads, their padded size, bytes
    assert facts["memory"] == {"weights": facts["bytes"], "kv_cache": cache, "context": 512}
    assert facts["metadata"]["tokenizer.ggml.tokens"] == files.PIECES
    assert "131.1 kB for a full KV cache of 512 tokens" in inspect(tmp_path / "m.gguf")


def test_files_that_cannot_run_are_listed_and_cannot_steer_the_terminal(tmp_path, inspect):
    path = tmp_path / "odd.gguf"
    path.write_bytes(files.raw_gguf({"note": "\x1b[2J", "x": float("nan")}, [("t", (2, 32), 200, bytes(32))]))
    text = inspect(path)
    assert "#200" in text and "no general.architecture" in text and "\x1b" not in text
    assert inspect(path, "--json")["metadata"]["x"] == "nan"
    assert "#200 are not supported" in inspect(path, "--tensor", "t")


def test_checkpoints_are_listed_under_their_own_names(tmp_path, inspect):
    facts = inspect(files.checkpoint(tmp_path, shards=2), "--json")
    assert {"name": "lm_head.weight", "type": "BF16", "shape": [265, 64], "bytes": 33920} in facts["tensors"]
    assert facts["problem"] is None
    assert "closest names are lm_head.weight" in inspect(tmp_path, "--tensor", "lm_head")


def test_tensor_statistics(tmp_path, inspect):
    values = np.random.default_rng(0).standard_normal((2100, 1024), np.float32) + np.arange(2100, dtype="f")[:, None]
    values[-1, :3] = np.nan, np.inf, 0
    path = files.saved(tmp_path / "m.gguf", files.ModelFile("m", {}, {"t": Tensor.from_floats(values)}))
    facts, finite = inspect(path, "--tensor", "t", "--json"), values[np.isfinite(values)].astype(float)
    expected = [finite.min(), finite.max(), finite.mean(), finite.std(), (finite == 0).sum(), 2]
    assert [facts[key] for key in ("min", "max", "mean", "std", "zeros", "non_finite")] == pytest.approx(expected)
    assert facts["values"] == values[:6, :6].tolist()
    assert f"{values[0, 0]:.6g}" in inspect(path, "--tensor", "t")
