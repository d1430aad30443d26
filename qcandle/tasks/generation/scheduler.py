"""Continuous batching: each step decodes every running job and prefills a chunk of one prompt.

The scheduler has no thread. Whoever waits for a job runs the steps, and those advance everybody's jobs.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable

from qcandle.base import system
from qcandle.base.errors import NonFiniteError, QcandleError
from qcandle.runtime.engine import Engine, Feed
from qcandle.tasks.generation.job import Job
from qcandle.tasks.generation.prefixes import PrefixCache
from qcandle.tasks.generation.speculation import Speculator

SHARED_CHUNK = 64
"""Prompt tokens in a CPU step that others are waiting on."""


class Scheduler:
    """Thread-safe."""

    def __init__(self, engine: Engine, slots: int, speculator: Speculator | None = None) -> None:
        self.slots, self._engine, self._speculator = slots, engine, speculator
        self.waiting: deque[Job] = deque()  # anybody appends; only the thread that steps removes
        self.running: list[Job] = []
        self._swept = 0  # the queue's length when it was last swept
        token_bytes = max(1, sum(4 * op.k.width for op in engine.program.attentions))
        self._prefixes = PrefixCache(slots, system.available_memory() // 4 // token_bytes)
        self._lock = threading.RLock()
        system.renew_lock_after_fork(self, threading.RLock)

    def submit(self, job: Job) -> None:
        self.waiting.append(job)

    def run_until(self, ready: Callable[[], object]) -> None:
        while not ready():
            try:
                if self._lock.acquire(timeout=0.01) and not ready():  # meanwhile another thread may do the work
                    self._step()
            finally:
                with contextlib.suppress(RuntimeError):  # not ours; asking the lock leaves Ctrl-C no gap
                    self._lock.release()

    def close(self) -> None:
        """Jobs that have not finished fail at their next step."""
        with self._lock:
            self._engine.close()
            self._prefixes.clear()
            if self._speculator:
                self._speculator.close()

    def _step(self) -> None:
        self._retire()
        jobs = [job for job in self.running if not job.paused]
        for job in jobs:
            job.sequence.truncate(len(job.tokens) - 1)  # drops wrong guesses, and what an interrupted step left
        decoding = [job for job in jobs if job.unread == 1]
        feeds = {job: Feed(job.sequence, job.tokens[-1:]) for job in decoding}
        # One prompt at a time, so that the next can share its pages.
        if reader := next((job for job in jobs if job.unread > 1), None) or self._admit(len(jobs)):
            crowded = decoding and self._engine.backend.device == "cpu"
            chunk = SHARED_CHUNK if crowded else self._engine.backend.max_tokens
            start = len(reader.sequence.tokens)
            feeds[reader] = Feed(reader.sequence, reader.tokens[start : start + chunk], int(reader.unread <= chunk))
        if self._speculator and len(feeds) == 1:  # a batch already uses the arithmetic that guesses would
            self._speculate(self._speculator, *feeds.popitem())
        else:
            self._run(feeds)
        self._retire()

    def _speculate(self, speculator: Speculator, job: Job, feed: Feed) -> None:
        length = len(job.tokens)
        if job.unread > 1 or length == job.prompt_length:
            speculator.prefill(job.tokens, len(job.sequence.tokens) + len(feed.tokens))
            self._run({job: feed})
            return
        guesses = speculator.propose(job.tokens, job.sampler, job.room - 1)
        self._run({job: Feed(job.sequence, feed.tokens + guesses, 1 + len(guesses))})
        speculator.observe(len(guesses), job.tokens[length:])

    def _run(self, feeds: dict[Job, Feed]) -> None:
        try:
            results = self._engine.step(list(feeds.values()))
        except Exception as error:
            broken = [job for job in feeds if not job.sequence.tokens] if isinstance(error, NonFiniteError) else feeds
            for job in broken:
                job.fail(error)
            return
        for (job, feed), rows in zip(feeds.items(), results, strict=True):
            try:
                job.advance(rows, feed.tokens[len(feed.tokens) - len(rows) + 1 :])
            except Exception as error:
                job.fail(error)
            except BaseException:
                job.fail(QcandleError("Generation was interrupted. Ask again."))
                raise

    def _admit(self, active: int) -> Job | None:
        while self.waiting and active < self.slots:
            job = self.waiting[0]
            if not job.done:
                job.start(self._prefixes.start(job.tokens[:-1], (other.sequence for other in self.running)))
                self.running = [*(other for other in self.running if other is not job), job]
            self.waiting.popleft()
            if not job.done:
                return job
        return None

    def _retire(self) -> None:
        for job in [job for job in self.running if job.done]:
            self.running = [other for other in self.running if other is not job]
            self._prefixes.keep(job.release())
        if len(self.waiting) >= 2 * self._swept + self.slots:  # jobs that left the queue must not pile up in it
            for job in [job for job in self.waiting.copy() if job.done]:
                self.waiting.remove(job)
            self._swept = len(self.waiting)
        self._swept = min(self._swept, len(self.waiting))
