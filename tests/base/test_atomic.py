import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from qcandle.base import atomic

WRITER = """
import pathlib, sys
from qcandle.base import atomic
with atomic.staged([pathlib.Path(sys.argv[1], name) for name in "ab"]) as partials:
    for partial in partials:
        partial.write_text("theirs")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def writer(tmp_path):
    """Another process, in the middle of writing `a` and `b`. It finishes when its input is closed."""
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as p:
        p.stdout.readline()
        yield p


def test_a_live_writer_keeps_its_files(writer, tmp_path):
    atomic.write_bytes(tmp_path / "a", b"ours")
    writer.stdin.close()
    assert writer.wait() == 0
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "theirs", "b": "theirs"}


def test_the_next_writer_removes_what_a_killed_one_left(writer, tmp_path):
    writer.kill()
    writer.wait()
    assert len(os.listdir(tmp_path)) == 3
    (tmp_path / "download.0123abcd.partial").write_text("another program's")
    atomic.write_bytes(tmp_path / "c", b"")
    assert sorted(os.listdir(tmp_path)) == ["c", "download.0123abcd.partial"]


def test_writers_in_one_folder_leave_each_other_alone(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: atomic.write_bytes(tmp_path / f"f{index}", b"x"), range(200)))
    assert len(os.listdir(tmp_path)) == 200


def test_signal_handlers_are_left_as_they_were(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    try:
        for handler in (signal.SIG_DFL, signal.SIG_IGN, print):
            signal.signal(signal.SIGTERM, handler)
            with atomic.staged([tmp_path / "a"]) as (partial,):
                partial.touch()
                assert (signal.getsignal(signal.SIGTERM) == handler) == (handler != signal.SIG_DFL)
            assert signal.getsignal(signal.SIGTERM) == handler
    finally:
        signal.signal(signal.SIGTERM, before)
