"""With QCANDLE_TEST_STRICT set, a test that skips for want of something fails instead.

A `skipif` mark says that a test does not apply to this kind of machine, and still skips. A missing peer, compiler or
file is reported with `pytest.skip` or `pytest.importorskip`.
"""

import os

import pytest


def _failing_if_skipped(report):
    if os.environ.get("QCANDLE_TEST_STRICT") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"QCANDLE_TEST_STRICT allows no skip. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if any(any(mark.args) for mark in item.iter_markers("skipif")) else _failing_if_skipped(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failing_if_skipped((yield))
