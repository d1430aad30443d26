"""A calibration that is stopped, and one of several mixes."""

import logging
import os
import subprocess
import sys

import pytest

import qcandle
from qcandle.calibration import layers, run, workers
from qcandle.calibration.recipe import Recipe
from qcandle.converter.plan import plan_types
from qcandle.loaders.gguf import read_gguf
from qcandle.loaders.model_file import ModelFile
from tests.support import files

SETTINGS = {"calibrate": True, "calibration_tokens": 512, "overwrite": True}

KILLED = """
import os, sys, qcandle
from qcandle.calibration import progress, spool

def reserve(self, *arguments, reserve=spool.Spool.reserve, done=[]):
    tensor, write = reserve(self, *arguments)
    def write_or_die(*arguments):
        done.append(write(*arguments))
        if len(done) == 13:  # between the second layer's gate and up matrices
            os._exit(9)
    return tensor, write_or_die

spool.Spool.reserve, progress.INTERVAL = reserve, 0
qcandle.convert(*sys.argv[1:], "Q4_0", calibrate=True, calibration_tokens=512, threads=1)
"""


@pytest.fixture
def source(tmp_path):
    """Its name is in its metadata, so that each test has entries of its own in the cache."""
    file = files.small_model(context=128)
    return files.saved(
        tmp_path / "source.gguf", ModelFile("", file.metadata | {"general.name": str(tmp_path)}, file.tensors)
    )


@pytest.fixture
def left():
    """The files for resuming that have appeared since the test began."""
    folder = qcandle.base.cache.folder() / "calibration"
    before = set(folder.glob("*_*"))
    return lambda: sorted(set(folder.glob("*_*")) - before)


def interrupted(monkeypatch, source, output, **settings):
    def visit(self, op, pieces, x, visit=layers._Mix.visit):
        if pieces[0].name == "blk.1.ffn_down.weight":
            raise KeyboardInterrupt
        return visit(self, op, pieces, x)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("qcandle.calibration.progress.INTERVAL", 0)
        patch.setattr(layers._Mix, "visit", visit)
        qcandle.convert(source, output, **SETTINGS, **settings)


def test_after_a_kill_the_rest_is_done_and_the_file_is_the_same(tmp_path, source, left, monkeypatch, caplog):
    whole = qcandle.convert(source, tmp_path / "whole.gguf", "Q4_0", **SETTINGS)
    assert not left()
    assert subprocess.run([sys.executable, "-c", KILLED, source, tmp_path / "out.gguf"]).returncode == 9
    assert sorted(os.listdir(tmp_path)) == ["source.gguf", "whole.gguf"] and len(left()) == 2
    visit, visited = layers._Mix.visit, []
    monkeypatch.setattr(
        layers._Mix, "visit", lambda *arguments: visited.append(arguments[2][0].name) or visit(*arguments)
    )
    with caplog.at_level(logging.INFO, "qcandle"):
        resumed = qcandle.convert(source, tmp_path / "out.gguf", "Q4_0", threads=3, **SETTINGS)
    assert visited == ["blk.1.ffn_gate.weight", "blk.1.ffn_down.weight", "output.weight"] and "Resuming" in caplog.text
    assert resumed.read_bytes() == whole.read_bytes() and not left()


def test_rows_that_were_rewritten_with_their_gains_are_resumed_from(tmp_path, source, monkeypatch, caplog):
    untuned = qcandle.convert(source, tmp_path / "untuned.gguf", "Q4_0", **SETTINGS)
    monkeypatch.setattr("qcandle.calibration.row_gains.MOST_BITS", 9)
    monkeypatch.setattr(layers, "SLAB", 48)
    whole = qcandle.convert(source, tmp_path / "whole.gguf", "Q4_0", **SETTINGS)
    interrupted(monkeypatch, source, tmp_path / "out.gguf", quant="Q4_0")
    with caplog.at_level(logging.INFO, "qcandle"):
        resumed = qcandle.convert(source, tmp_path / "out.gguf", "Q4_0", **SETTINGS)
    assert "Resuming" in caplog.text and resumed.read_bytes() == whole.read_bytes() != untuned.read_bytes()


@pytest.mark.parametrize("damage", ["matrices", "state", "no matrices"])
def test_damaged_progress_is_not_used(tmp_path, source, left, monkeypatch, caplog, damage):
    whole = qcandle.convert(source, tmp_path / "whole.gguf", "Q4_0", **SETTINGS)
    interrupted(monkeypatch, source, tmp_path / "out.gguf", quant="Q4_0")
    path = left()[damage == "state"]
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(
        b"" if damage == "no matrices" else content[:middle] + b"\x55" * 20_000 + content[middle + 20_000 :]
    )
    assert qcandle.convert(source, tmp_path / "out.gguf", "Q4_0", **SETTINGS).read_bytes() == whole.read_bytes()
    assert "is damaged" in caplog.text and not left()


def test_a_budget_is_not_measured_again_and_other_settings_start_afresh(tmp_path, source, monkeypatch, caplog):
    interrupted(monkeypatch, source, tmp_path / "out.gguf", bits=5.5)
    monkeypatch.delattr("qcandle.calibration.sensitivity.measure")
    with caplog.at_level(logging.INFO, "qcandle"):
        qcandle.convert(source, tmp_path / "out.gguf", bits=6.5, **SETTINGS)
        assert "Resuming" not in caplog.text
        qcandle.convert(source, tmp_path / "out.gguf", bits=5.5, **SETTINGS)
        assert "Resuming" in caplog.text


def test_a_cache_that_is_full_only_prevents_resuming(tmp_path, source, left, monkeypatch, caplog):
    whole = qcandle.convert(source, tmp_path / "whole.gguf", "Q4_0", **SETTINGS)
    monkeypatch.setattr("qcandle.calibration.progress._free", lambda folder: 1000)
    assert qcandle.convert(source, tmp_path / "out.gguf", "Q4_0", **SETTINGS).read_bytes() == whole.read_bytes()
    assert "will start again" in caplog.text and not left()


def test_mixes_share_the_original_and_each_gets_what_it_would_alone(source, monkeypatch):
    file, stages = read_gguf(source), []
    plans = [plan_types(file, mix) for mix in ("Q4_0", "Q5_1", "Q4_0")]
    plans[2]["blk.0.attn_k.weight"] = file.tensors["blk.0.attn_k.weight"].format  # so other channels are rescaled
    original = layers._Original.run
    monkeypatch.setattr(layers._Original, "run", lambda self, stage: stages.append(stage) or original(self, stage))

    def made(plans):
        with workers.start(2) as pool:
            calibration = run.Calibration(file, Recipe(calibrate=True, calibration_tokens=512), pool, None)
            results = [files.contents(ModelFile("", {}, tensors)) for tensors, _ in calibration.quantize_all(plans)]
        calibration.finish()
        return results

    together, shared = made(plans), len(stages)
    assert together == [made([plan])[0] for plan in plans] and together[0] != together[1]
    assert 3 * shared == 2 * (len(stages) - shared)
