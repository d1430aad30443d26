"""Keeps typing from showing in the middle of an answer."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def echo_off() -> Iterator[None]:
    """What is typed meanwhile waits for the next prompt. Echoed, it would move the cursor under a redrawn block."""
    if sys.platform != "win32" and _in_foreground():  # a Windows console echoes only while it is being read
        import termios

        usual, silent = termios.tcgetattr(sys.stdout), termios.tcgetattr(sys.stdout)
        silent[3] &= ~(termios.ECHO | termios.ICANON)  # the local modes; Ctrl-C still interrupts
        try:
            termios.tcsetattr(sys.stdout, termios.TCSANOW, silent)
            yield
        finally:
            if _in_foreground():
                termios.tcsetattr(sys.stdout, termios.TCSANOW, usual)
    else:
        yield


def _in_foreground() -> bool:
    """Whether standard output is our terminal. A background job that changed its modes would be stopped."""
    try:
        return os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    except (OSError, ValueError):
        return False
