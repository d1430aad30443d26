"""The limit on how many sequences run and wait."""

import contextlib
from collections.abc import Iterator

from starlette.exceptions import HTTPException

from qcandle.api.conversation import Job, Reply
from qcandle.api.loaded import LoadedModel

_STOPPING = "The server is shutting down. Try again once it is back."


class Admission:
    """Its methods belong to the event loop's thread."""

    def __init__(self, slots: int, queue_length: int) -> None:
        self._slots, self._queue_length, self.capacity = slots, queue_length, slots + queue_length
        self._jobs: dict[Job, LoadedModel] = {}
        self._reserved = 0  # places of the requests that are being parsed, or that do not generate
        self._stopped = False

    def load(self) -> tuple[int, int]:
        """How many sequences run, and how many wait."""
        jobs = [job for job in self._jobs if not job.done]
        started = {job for model in set(self._jobs.values()) for job in model.scheduler.running}
        running = len(started.intersection(jobs))
        return running, len(jobs) - running + self._reserved

    def check_running(self) -> None:
        if self._stopped:
            raise HTTPException(503, _STOPPING)

    @contextlib.contextmanager
    def reservation(self) -> Iterator[None]:
        """A place for a request that has no sequences."""
        self._check_room(1)
        self._reserved += 1
        try:
            yield
        finally:
            self._reserved -= 1

    @contextlib.contextmanager
    def places(self, replies: list[Reply], model: LoadedModel) -> Iterator[None]:
        self._check_room(len(replies))
        self._jobs |= {reply.job: model for reply in replies}
        try:
            yield
        finally:
            for reply in replies:
                del self._jobs[reply.job]

    def stop(self) -> None:
        """Fails every request that has not finished, and all later ones."""
        self._stopped = True
        for job in self._jobs:
            job.fail(HTTPException(503, _STOPPING))

    def _check_room(self, sequences: int) -> None:
        self.check_running()
        if (held := sum(self.load())) and held + sequences > self.capacity:
            limits = f"{self._slots} sequences run and {self._queue_length} may wait"
            raise HTTPException(429, f"The server is full: {limits}. Try again shortly.", {"Retry-After": "1"})
