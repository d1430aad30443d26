"""The thread that runs the scheduler's steps, and the queue in front of it."""

import contextlib
import threading
from collections.abc import Iterator

from starlette.exceptions import HTTPException

from qcandle.base.report import log
from qcandle.runtime.scheduler import Scheduler
from qcandle.tasks.generation.job import Job

_STOPPING = "The server is shutting down. Try again once it is back."
_BROKEN = "The server can no longer run the model. Its log has the cause. Restart it."


class Worker:
    """Its methods belong to the event loop's thread."""

    def __init__(self, slots: int, queue_length: int) -> None:
        self._slots, self._queue_length, self.capacity = slots, queue_length, slots + queue_length
        self.scheduler: Scheduler | None = None  # it must be set before the first job
        self._jobs: list[Job] = []
        self._reserved = 0  # places of the requests that are being parsed, embedded or reranked
        self._ended: str | None = None  # why no job will run any more
        self._stuck = False  # steps fail even with no job left to run
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._work, name="qcandle-scheduler", daemon=True)
        self._thread.start()

    def load(self) -> tuple[int, int]:
        """How many jobs run, and how many wait."""
        self._jobs = [job for job in self._jobs if not job.done]
        running = sum(not job.done for job in self.scheduler.running) if self.scheduler else 0
        return running, max(0, len(self._jobs) - running) + self._reserved

    def check_health(self) -> None:
        if self._ended or self._stuck:
            raise HTTPException(503, self._ended or _BROKEN)

    def check_running(self) -> None:
        if self._ended:
            raise HTTPException(503, self._ended)

    def _check_room(self, jobs: int) -> None:
        self.check_running()
        if (held := sum(self.load())) and held + jobs > self.capacity:
            limits = f"{self._slots} sequences run and {self._queue_length} may wait"
            raise HTTPException(429, f"The server is full: {limits}. Try again shortly.", {"Retry-After": "1"})

    @contextlib.contextmanager
    def reservation(self) -> Iterator[None]:
        """A place in the queue for a request that has no jobs yet."""
        self._check_room(1)
        self._reserved += 1
        try:
            yield
        finally:
            self._reserved -= 1

    def submit(self, jobs: list[Job]) -> None:
        assert self.scheduler
        self._check_room(len(jobs))
        self._jobs += jobs
        for job in jobs:
            self.scheduler.submit(job)
        self._wake.set()
        if self._ended:  # the thread died just now
            self._end(self._ended)

    def stop(self) -> None:
        """Fails every job that has not finished."""
        self._end(_STOPPING)

    def join(self) -> None:
        self._thread.join()

    def _end(self, reason: str) -> None:
        self._ended = self._ended or reason
        self._fail_all(HTTPException(503, self._ended))
        self._wake.set()

    def _fail_all(self, error: Exception) -> int:
        unfinished = [job for job in self._jobs if not job.done]
        for job in unfinished:
            job.fail(error)
        return len(unfinished)

    def _work(self) -> None:
        try:
            while not self._ended:
                self._wake.wait()
                self._wake.clear()
                if self.scheduler:
                    self._drain(self.scheduler)
        finally:
            self._end(_BROKEN)

    def _drain(self, scheduler: Scheduler) -> None:
        """Runs steps until no job is left. The scheduler fails a job for its own errors; any other fails them all."""
        retried = False
        while True:
            try:
                scheduler.run_until(lambda: not (scheduler.running or scheduler.waiting))
            except (SystemExit, KeyboardInterrupt):
                raise
            except BaseException as error:  # a panic in a Rust library is no `Exception`
                failed = self._fail_all(error if isinstance(error, Exception) else RuntimeError(repr(error)))
                if retried and not failed:
                    log.error("The scheduler fails even with no request to run.", exc_info=error)
                    self._stuck = True
                    return
                retried = True
            else:
                self._stuck = False
                return
