"""Whatever goes wrong, the source and any earlier output stay intact, and no partial file has the final name."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

import qcandle
from qcandle import QcandleError
from tests.support import files

CONVERT = "from qcandle.cli import main; sys.exit(main(['convert', 'm.gguf', '-qF16', '-o', 'old.gguf', '--force']))"


@pytest.fixture
def folder(tmp_path):
    files.saved(tmp_path / "m.gguf", files.small_model())
    (tmp_path / "old.gguf").write_bytes(b"earlier")
    return tmp_path


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_an_existing_output_needs_overwrite(folder):
    with pytest.raises(QcandleError, match=r"exists.*--force"):
        qcandle.convert(folder / "m.gguf", folder / "old.gguf", "F16")
    assert snapshot(folder)["old.gguf"] == b"earlier"
    assert qcandle.convert(folder / "m.gguf", folder / "old.gguf", "F16", overwrite=True).read_bytes()[:4] == b"GGUF"


def test_the_input_is_never_overwritten(folder):
    os.link(folder / "m.gguf", folder / "link.gguf")
    before = snapshot(files.checkpoint(folder))
    for source, output in (("m.gguf", "m.gguf"), ("m.gguf", "link.gguf"), (".", "model.safetensors")):
        with pytest.raises(QcandleError, match="is the input"):
            qcandle.convert(folder / source, folder / output, "F16", overwrite=True)
    assert snapshot(folder) == before


def test_a_disk_that_is_too_small_is_noticed_first(folder, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(QcandleError, match=r"needs 2\d\d.* kB, but its disk has 1 kB"):
        qcandle.convert(folder / "m.gguf", folder / "new.gguf", "F16")


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX limits and signals")
@pytest.mark.parametrize(
    ("accident", "code", "message"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))", 1, "Cannot write old.gguf"),
        ("os.fsync = lambda file: signal.raise_signal(signal.SIGINT)", 130, "Interrupted"),
        ("os.fsync = lambda file: signal.raise_signal(signal.SIGTERM)", -15, ""),
        ("signal.signal(1, signal.SIG_DFL); os.fsync = lambda file: signal.raise_signal(signal.SIGHUP)", -1, ""),
        ("os.fsync = lambda file: signal.raise_signal(signal.SIGKILL)", -9, ""),
    ],
    ids=["full", "interrupted", "terminated", "hung up", "killed"],
)
def test_accidents(folder, accident, code, message):
    before = snapshot(folder)
    script = f"import os, resource, signal, sys; signal.signal(2, signal.default_int_handler); {accident}\n{CONVERT}"
    result = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert result.returncode == code and message in result.stderr and "Traceback" not in result.stderr
    if code == -signal.SIGKILL:  # the next run cleans up
        qcandle.convert(folder / "m.gguf", folder / "next.gguf", "F16").unlink()
    assert snapshot(folder) == before
