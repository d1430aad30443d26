"""Runs a command and reports what it cost."""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple


class Finished(NamedTuple):
    output: str
    log: str  # its standard error
    first_output_seconds: float
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # resident, mapped file pages included


def run(*command: object, **environment: str) -> Finished:
    """A failure ends the benchmark."""
    arguments, start = list(map(str, command)), time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=errors, env=os.environ | environment)
        output, first = process.stdout.read(1), time.perf_counter() - start
        output += process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        errors.seek(0)
        log = errors.read().decode(errors="replace")
    if status:
        sys.exit(f"This failed: {' '.join(arguments)}\n{log[-2000:]}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Finished(output.decode(errors="replace"), log, first, seconds, usage.ru_utime + usage.ru_stime, peak)


def qcandle(*arguments: object, **environment: str) -> Finished:
    return run(sys.executable, "-m", "qcandle", *arguments, **environment)
