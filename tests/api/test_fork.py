"""`os.fork` while another thread is in the middle of a call. Each case needs a fresh interpreter."""

import os
import subprocess
import sys

import pytest

from tests.support.scripted import scripted_model

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")

# The thread is held at the first call of one function until the fork has begun, and a little longer.
PROGRAM = """
import os, signal, sys, threading, time
import numpy as np
import qcandle

path, file, function = sys.argv[1:]
model, weights = qcandle.load(path, "cpu", threads=2), qcandle.quantize(np.ones((32, 32)), "F32")
reached, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)

def use():
    assert model.generate("x", frequency_penalty=0.1).text == "[1]"
    assert model.chat([{"role": "user", "content": "x"}], json_schema={"type": "array"}).text == "[1]"
    assert (weights.matmul(np.ones(32)) == 32).all()

def hold(frame, event, _):
    if frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file):
        sys.setprofile(None)
        reached.set()
        forking.wait()
        time.sleep(0.2)

threading.setprofile(hold)
thread = threading.Thread(target=use)
thread.start()
assert reached.wait(60)
if not (child := os.fork()):
    signal.alarm(30)
    use()
    os._exit(0)
thread.join()
use()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize(
    ("file", "function"),
    [
        ("api/loaded.py", "_generator"),
        ("tokenizers/__init__.py", "<module>"),
        ("jinja2/__init__.py", "<module>"),
        ("llguidance/__init__.py", "<module>"),
        ("generation/grammar.py", "_compile"),
        ("kernels/backend.py", "run_rows"),
    ],
)
def test_parent_and_child_both_work(tmp_path, file, function):
    path = scripted_model(tmp_path / "model.gguf", ["[", "1", "]"])
    result = subprocess.run([sys.executable, "-c", PROGRAM, path, file, function], capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode()
