"""Files that another process has mapped or is writing. Windows lets nobody replace or remove them; POSIX does."""

import gc
import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import qcandle
from qcandle.base import atomic, system
from tests.compatibility import stored
from tests.support.commands import attempt, succeed
from tests.support.serving import serving

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="psutil cannot list mappings there")

WINDOWS = sys.platform == "win32"
REQUEST = {"prompt": "Hello", "max_tokens": 4, "temperature": 0}
MAPPED = ("--device", "numpy")  # it reads weights from the file at every step


def completion(server):
    return json.loads(server.fetch("/v1/completions", REQUEST)[1])["choices"][0]["text"]


def is_held(path):
    return system.in_use(path) if WINDOWS else any(str(path) == each.path for each in psutil.Process().memory_maps())


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copy(stored.MODEL, tmp_path / "model.gguf"))


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("QCANDLE_CACHE", str(tmp_path / "cache"))
    return stored.write_checkpoint(tmp_path / "checkpoint", stored.headers()["llama"]["checkpoint"])


def test_replacing_a_model_that_is_being_served(copy):
    replace = ("convert", stored.MODEL, "-q", "F16", "-o", copy, "--force")
    with serving(copy, *MAPPED) as server:
        before = completion(server)
        code, _, messages = attempt(*replace)
        assert completion(server) == before
        assert (code, "in use" in messages, copy.read_bytes() == stored.MODEL.read_bytes()) == (WINDOWS,) * 3, messages
        assert list(copy.parent.iterdir()) == [copy]
    succeed(*replace)


def test_removing_a_cached_model_that_is_being_served(checkpoint):
    with serving(checkpoint, "--tokenizer", stored.MODEL, *MAPPED) as server:
        before = completion(server)
        qcandle.load(f"{checkpoint}:Q4_0", device="numpy", tokenizer=stored.MODEL).close()
        qcandle.load(f"{checkpoint}:F16", device="numpy", tokenizer=stored.MODEL).close()
        code, _, messages = attempt("cache", "clear")
        assert completion(server) == before
        assert (code, "in use" in messages) == (WINDOWS, WINDOWS), messages
        assert [("Q8_0" in line) for line in succeed("cache").splitlines()] == [True] * WINDOWS
    succeed("cache", "clear")
    assert not succeed("cache")


def test_a_source_that_changes_while_its_conversion_is_being_served(checkpoint):
    with serving(checkpoint, "--tokenizer", stored.MODEL, *MAPPED) as server:
        before, config = completion(server), checkpoint / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 77}))
        with qcandle.load(checkpoint, device="numpy", tokenizer=stored.MODEL) as model:
            assert model.context == 77
        assert completion(server) == before


def test_a_damaged_conversion_is_replaced(checkpoint, tmp_path):
    qcandle.load(checkpoint, device="numpy", tokenizer=stored.MODEL).close()
    (cached,) = tmp_path.glob("cache/models/*.gguf")
    whole = cached.read_bytes()
    cached.write_bytes(whole[:-100])
    qcandle.load(checkpoint, device="numpy", tokenizer=stored.MODEL).close()
    assert cached.read_bytes() == whole


@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_closing_a_model_frees_its_file(copy, device):
    with qcandle.load(copy, device=device) as model:
        assert model.generate("Hello", max_tokens=2).completion_tokens
    assert not is_held(copy)


def test_converting_frees_its_source_and_its_output(checkpoint, tmp_path, request):
    gc.disable()  # a reference cycle would hold them until some later collection
    request.addfinalizer(gc.enable)
    for quant in ("F16", "Q8_0"):
        output = qcandle.convert(checkpoint, tmp_path / "out.gguf", quant, tokenizer=stored.MODEL, overwrite=True)
        assert qcandle.load_tokenizer(output).encode("Hello")
        assert not is_held(output) and not is_held(checkpoint / "model.safetensors")


def test_a_partial_file_is_kept_until_its_writer_is_killed(tmp_path):
    program = (
        "import pathlib, sys; from qcandle.base import atomic\n"
        "with atomic.staged([pathlib.Path(sys.argv[1])]) as (partial,): partial.touch(); print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, tmp_path / "slow"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        atomic.write_bytes(tmp_path / "quick", b"")
        assert list(tmp_path.glob("slow*.partial"))
        writer.kill()
        writer.wait()
    atomic.write_bytes(tmp_path / "quick", b"")
    assert [path.name for path in tmp_path.iterdir()] == ["quick"]
