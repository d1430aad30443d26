"""Running from a repacked copy in the cache."""

import ctypes
import mmap
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import qcandle
from qcandle.base import cache, system
from qcandle.calibration import corpus
from qcandle.kernels.cpu.matrix import Matrix
from qcandle.quant.formats import Q8_0
from tests.support import tiny
from tests.support.blocks import random_tensor
from tests.support.commands import succeed
from tests.support.files import saved, small_model


def logits(path, **options):
    with qcandle.load(path, "cpu", **options) as model:
        return model.logits(tiny.TOKENS)


def copies(path):
    return list(cache.folder().glob(f"repacked/*-{cache.path_digest(path)}-*"))


@pytest.fixture
def path(tmp_path):
    path = saved(tmp_path / "mixed model.gguf", tiny.tiny_model("qwen3moe", "Q8_0"))
    yield path
    for copy in copies(path):
        copy.unlink()


def test_the_logits_are_the_same_and_the_copy_is_written_once(path, caplog, monkeypatch):
    usual = logits(path)
    assert not copies(path)
    assert np.array_equal(logits(path, mmap=True), usual)
    assert "repacked copy of the weights (" in caplog.text
    monkeypatch.delattr(Matrix, "fill")
    assert np.array_equal(logits(path, mmap=True, threads=1), usual)


def test_a_changed_model_or_a_cut_copy_is_repacked(path):
    first = logits(path, mmap=True)
    os.truncate(copies(path)[0], 1000)
    assert np.array_equal(logits(path, mmap=True), first)
    path.write_bytes(saved(path.with_name("other.gguf"), tiny.tiny_model("qwen3moe", "Q8_0", seed=1)).read_bytes())
    assert np.array_equal(logits(path, mmap=True), logits(path))
    assert not np.array_equal(logits(path), first)
    assert len(copies(path)) == 1


def test_a_model_that_does_not_fit_is_mapped_unless_that_is_refused(path, monkeypatch, caplog):
    usual = logits(path)
    monkeypatch.setattr(system, "available_memory", lambda: path.stat().st_size // 2)
    assert np.array_equal(logits(path), usual)
    assert "runs from mapped pages" in caplog.text
    with pytest.raises(qcandle.QcandleError, match=r"needs .* only .* Allow --mmap"):
        logits(path, mmap=False)


def test_only_the_chosen_experts_are_read_ahead(path, monkeypatch):
    file, asked = tiny.tiny_model("qwen3moe", "Q8_0", experts=8), []
    path.write_bytes(saved(path.with_name("other.gguf"), file).read_bytes())
    advise = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(lambda *arguments: asked.append(arguments))
    monkeypatch.setattr(system, "advise_function", lambda: ctypes.cast(advise, ctypes.c_void_p).value)
    monkeypatch.setattr(system, "available_memory", lambda: path.stat().st_size // 2)
    with qcandle.load(path, "cpu", 1) as model:
        model.logits([5])
    chosen = sum(tensor.nbytes for name, tensor in file.tensors.items() if "_exps" in name) * 2 // 8
    assert chosen <= sum(size for _, size, _ in asked) < chosen + len(asked) * mmap.PAGESIZE
    assert not any(address % mmap.PAGESIZE for address, _, _ in asked)


def test_a_full_disk_is_named(path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10))
    with pytest.raises(qcandle.QcandleError, match=r"copy of [\d.]+ .B in .*No space.*QCANDLE_CACHE"):
        logits(path, mmap=True)
    assert not copies(path)


def test_the_cache_command_lists_and_removes_a_copy(path):
    logits(path, mmap=True)
    name = f"repacked/{copies(path)[0].name}"
    assert name in succeed("cache")
    succeed("cache", "remove", name)
    assert not copies(path)


CAPPED = """
import re, resource, sys
import numpy as np
import qcandle

small, large, room = sys.argv[1:]
qcandle.load(small, "cpu", 1).logits([1])  # the libraries and kernels are not the model's
held = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (held + int(room),) * 2)
np.save(large + ".npy", qcandle.load(large, "cpu", 1).logits(range(9)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts private mappings against the limit")
def test_private_memory_capped_at_half_the_file(path):
    file = tiny.tiny_model("qwen3moe", "Q8_0", experts=32, hidden=32, layers=32)
    file.metadata["qwen3moe.expert_feed_forward_length"] = 384
    up, down = (random_tensor(Q8_0, (32, *shape), 0) for shape in ((384, 128), (128, 384)))
    file.tensors |= {name: down if "down" in name else up for name in file.tensors if "_exps" in name}
    large = saved(path.with_name("large.gguf"), file)
    try:
        subprocess.run([sys.executable, "-c", CAPPED, path, large, str(large.stat().st_size // 2)], check=True)
        assert copies(large)
        assert np.array_equal(np.load(f"{large}.npy"), qcandle.load(large, "cpu").logits(range(9)))
    finally:
        for each in (*copies(large), large):
            each.unlink()


def test_a_model_that_does_not_fit_writes_calibration_text_from_mapped_pages(monkeypatch, caplog):
    file = small_model(context=16, layers=24, width=256, hidden=512)
    expected = corpus.generate(file, 32, 0, 1)
    monkeypatch.setattr("qcandle.base.system.available_memory", lambda: 6_000_000)
    assert corpus.generate(file, 32, 0, 1) == expected and "mapped pages" in caplog.text
    assert not list(cache.folder().glob("repacked/calibration-*"))
