"""The `qcandle` command in a process of its own, as users run it."""

import subprocess
import sys


def attempt(*arguments, stdin=b""):
    """The exit code, the output and the messages."""
    command = [sys.executable, "-m", "qcandle", *map(str, arguments)]
    result = subprocess.run(command, input=stdin, capture_output=True, timeout=600)
    output, messages = (data.decode(errors="replace").replace("\r\n", "\n") for data in (result.stdout, result.stderr))
    assert "Traceback" not in messages, messages
    return result.returncode, output, messages


def succeed(*arguments, stdin=b""):
    """The output."""
    code, output, messages = attempt(*arguments, stdin=stdin)
    assert code == 0, messages
    return output
