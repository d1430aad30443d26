import os
import signal

import pytest

from tests.support.guard_pages import guard_pages  # noqa: F401
from tests.support.instruction_sets import instruction_set  # noqa: F401
from tests.support.strict import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tests never touch the user's cache. QCANDLE_TEST_CACHE keeps compiled kernels between runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QCANDLE_CACHE", os.environ.get("QCANDLE_TEST_CACHE") or str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        yield


def pytest_configure():
    """A run that was started in the background ignores Ctrl-C, and the programs that it tests would inherit that."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_terminal_summary(terminalreporter):
    """Shows what tests recorded under "report", such as the CUDA kernels' registers."""
    for result in terminalreporter.stats.get("passed", ()):
        if report := dict(result.user_properties).get("report"):
            terminalreporter.write_line(report)
