"""The thread that runs the scheduler's steps, and the queue in front of it."""

import threading

from starlette.exceptions import HTTPException

from qcandle.tasks.generation.job import Job
from qcandle.tasks.generation.scheduler import Scheduler


class Worker:
    """Its methods belong to the event loop's thread."""

    def __init__(self, scheduler: Scheduler, queue_length: int) -> None:
        self._scheduler, self._queue_length = scheduler, queue_length
        self._jobs: list[Job] = []
        self._wake, self._stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="qcandle-scheduler", daemon=True)
        self._thread.start()

    def load(self) -> tuple[int, int]:
        """How many jobs run, and how many wait."""
        self._jobs = [job for job in self._jobs if not job.done]
        running = sum(not job.done for job in self._scheduler.running)
        return running, max(0, len(self._jobs) - running)

    def submit(self, jobs: list[Job]) -> None:
        if self._stopping:
            raise _shutting_down()
        held, slots = sum(self.load()), self._scheduler.slots
        if held and held + len(jobs) > slots + self._queue_length:
            limits = f"{slots} sequences run and {self._queue_length} may wait"
            raise HTTPException(429, f"The server is full: {limits}. Try again shortly.", {"Retry-After": "1"})
        self._jobs += jobs
        for job in jobs:
            self._scheduler.submit(job)
        self._wake.set()

    def stop(self) -> None:
        """Fails every job that has not finished."""
        self._stopping = True
        for job in self._jobs:
            job.fail(_shutting_down())
        self._wake.set()

    def join(self) -> None:
        self._thread.join()

    def _work(self) -> None:
        scheduler = self._scheduler
        while not self._stopping:
            self._wake.wait()
            self._wake.clear()
            try:
                scheduler.run_until(lambda: not (scheduler.running or scheduler.waiting))
            except Exception as error:  # such as MemoryError: those who wait hear of it, and the thread lives on
                for job in self._jobs:
                    job.fail(error)
                self._wake.set()


def _shutting_down() -> HTTPException:
    return HTTPException(503, "The server is shutting down. Try again once it is back.")
