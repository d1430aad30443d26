import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = """
import pytest

@pytest.fixture
def peer():
    pytest.skip("no peer")

def test_in_a_fixture(peer): ...

@pytest.mark.skipif(False, reason="applies here")
def test_in_the_body():
    pytest.skip("no compiler")

@pytest.mark.skipif(True, reason="another platform")
def test_by_a_mark(): ...

@pytest.mark.xfail
def test_known_to_fail():
    assert False
"""


@pytest.mark.parametrize(
    ("strict", "summary"), [("", "4 skipped, 1 xfailed"), ("1", "1 failed, 1 skipped, 1 xfailed, 2 errors")]
)
def test_only_a_mark_may_skip_in_a_strict_run(tmp_path, strict, summary):
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "test_import.py").write_text("import pytest; pytest.importorskip('no_such_peer')")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.strict", "--continue-on-collection-errors"]
    settings = {"QCANDLE_TEST_STRICT": strict, "PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
    assert result.stdout.splitlines()[-1].startswith(summary), result.stdout
