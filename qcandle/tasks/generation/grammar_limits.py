"""Keeps a grammar from crashing or stalling the process that compiles it.

llguidance follows each `$ref` by recursion, and some small schemas cost it exponential time. Neither can be caught
or interrupted, so a grammar that might do either is first compiled by a child process, which runs this module.
"""

import functools
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import llguidance

from qcandle.base import forking
from qcandle.base.errors import QcandleError

T = TypeVar("T")

MOST_SECONDS = 10  # of processor time, so that load changes no verdict
MOST_MEMORY = 1 << 30
MOST_STACK = 16 << 20  # twice a usual thread's; it holds about 1,800 objects that each refer to the next

_STARTED = b"started"
_TOO_SLOW, _TOO_LARGE = 71, 72  # the child's exit codes
_trials = threading.Semaphore(2)  # at once, which bounds their memory
_stack_lock = threading.Lock()  # `threading.stack_size` is one setting for the whole process


def compile_within_limits(lark: str, subject: str, build: Callable[[], T]) -> T:
    """The result of `build`, which compiles `lark` in another thread. It may not call `forking.postponed`."""
    if _needs_trial(lark) and (problem := _trial(lark, MOST_SECONDS, MOST_MEMORY)):
        raise QcandleError(f"{subject} is too complex: {problem}. Simplify it.")
    return _start(build, 2 * MOST_STACK).result()


def _needs_trial(lark: str) -> bool:
    """A short schema is cheap unless it has regular expressions, or intersects many others. `%lark` is a user's own."""
    risky = ('"pattern', '"allOf"', "%lark", " & ")
    return len(lark) > 8192 or lark.count('"$ref"') > 8 or any(word in lark for word in risky)


@functools.lru_cache(maxsize=32)
def _trial(lark: str, seconds: float, memory: int) -> str | None:
    """The limit that the grammar exceeds. None too in an embedded or frozen Python, which can start no child."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return None
    try:
        with forking.postponed(), _trials:
            child = subprocess.run(
                [sys.executable, "-P", "-m", __name__],
                input=json.dumps([lark, seconds, memory]).encode() + b"\n",
                capture_output=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
    except OSError as error:
        raise QcandleError(f"Cannot start the process that checks a grammar: {error}. Try again.") from None
    if not child.returncode or _STARTED not in child.stdout:
        return None
    return {
        _TOO_SLOW: f"compiling it takes more than {seconds:g} seconds",
        _TOO_LARGE: f"compiling it takes more than {memory >> 20} MiB of memory",
    }.get(child.returncode, f"its references are nested too deeply for a stack of {MOST_STACK >> 20} MiB")


def _start(function: Callable[[], T], stack: int) -> Future[T]:
    """Calls `function` in a thread with a stack of this size."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # a Rust panic is no `Exception`
            future.set_exception(error)

    with forking.postponed(), _stack_lock:
        usual = threading.stack_size(stack)
        try:
            threading.Thread(target=call, name="qcandle-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return future


def _run_trial() -> int:
    """The child's exit code. Errors in the grammar are left for the parent to find."""
    import psutil

    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a stack overflow is an expected verdict
    lark, seconds, memory = json.loads(sys.stdin.buffer.readline())
    os.write(1, _STARTED)
    deadline, process = time.process_time() + seconds, psutil.Process()
    tokenizer = llguidance.LLTokenizer("byte")
    lark = re.sub(r'(?<=\s)<[^<>\s"\\]+>(?=\s|$)', "<[0]>", lark)  # it lacks the model's control tokens
    future = _start(lambda: llguidance.LLMatcher(tokenizer, lark, log_level=0).compute_bitmask(), MOST_STACK)
    while not wait([future], 0.05).done:
        if time.process_time() > deadline:
            return _TOO_SLOW
        if process.memory_info().rss > memory:
            return _TOO_LARGE
    return 0


if __name__ == "__main__":
    os._exit(_run_trial())  # the compiling thread cannot be joined
