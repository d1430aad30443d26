"""Runs the scheduler's steps in a thread, for callers on an event loop, who cannot run them themselves."""

import atexit
import os
import threading
import weakref
from collections.abc import Iterable

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.runtime.request import Request
from qcandle.runtime.scheduler import Scheduler

_drivers: "weakref.WeakSet[Driver]" = weakref.WeakSet()


class Driver:
    """Thread-safe. The thread lives only while there are requests to run."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._stopped: Exception | None = None
        self._reset()
        _drivers.add(self)

    def _reset(self) -> None:
        self._lock, self._requests = threading.Lock(), list[Request]()
        self._thread: threading.Thread | None = None
        self.healthy = True  # false while steps fail even with no request left to run

    def submit(self, requests: Iterable[Request]) -> None:
        with self._lock:
            for request in requests:
                if self._stopped:
                    request.fail(self._stopped)
                self._requests.append(request)
                self._scheduler.submit(request)
            if not self._thread:
                thread = threading.Thread(target=self._work, name="qcandle-scheduler", daemon=True)
                thread.start()
                self._thread = thread

    def stop(self, error: Exception) -> None:
        """Fails every request that has not finished, and every later one."""
        self._stopped = self._stopped or error
        self._fail_all(self._stopped)

    def join(self) -> None:
        if thread := self._thread:
            thread.join()

    def _fail_all(self, error: Exception) -> int:
        with self._lock:
            unfinished = [request for request in self._requests if not request.done]
        for request in unfinished:
            request.fail(error)
        return len(unfinished)

    def _idle(self) -> bool:
        """A finished request needs one more step to give up its slot."""
        with self._lock:
            self._requests = [each for each in self._requests if not each.done or each in self._scheduler.running]
            return not self._requests

    def _work(self) -> None:
        """The scheduler fails a request for its own errors. Any other error fails them all."""
        retried = False
        while True:
            try:
                self._scheduler.run_until(self._idle)
                self.healthy = True
            except BaseException as error:  # a panic in a Rust library is no `Exception`
                if self._fail_all(error if isinstance(error, Exception) else RuntimeError(repr(error))) or not retried:
                    retried = True
                    continue
                log.error("The scheduler fails even with no request to run.", exc_info=error)
                self.healthy = False
            with self._lock:
                self._requests = [] if all(request.done for request in self._requests) else self._requests
                if not self._requests:
                    self._thread = None
                    return


@atexit.register
def _stop_all() -> None:
    """A step must not run while the interpreter frees the weights."""
    for driver in list(_drivers):
        driver.stop(QcandleError("Python is exiting."))
        driver.join()


def _reset_all() -> None:
    for driver in _drivers:
        driver._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
