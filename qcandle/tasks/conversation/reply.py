"""A job's output as events, read without waiting, in a loop, or on an event loop."""

from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import aclosing, closing

from qcandle.tasks.generation import generator as generation
from qcandle.tasks.generation.driver import Driver
from qcandle.tasks.generation.events import Event, Logprobs, PromptLogprobs
from qcandle.tasks.generation.job import Job
from qcandle.tasks.generation.result import Completion


class Reply:
    """It runs once its output is waited for. One thread at a time may read it."""

    def __init__(self, generator: generation.Generator, job: Job, prompt: list[int]) -> None:
        self._generator, self.job, self.prompt = generator, job, prompt
        self.closed = False  # the result has been read
        self._logprobs, self._prompt_scored = 0, job.prompt_logprobs is not None

    def read(self) -> list[Event]:
        """The events that are new. The last of all is the `Completion`. Raises the job's error."""
        job, done = self.job, self.job.done  # first, since the job runs on in another thread
        if job.error:
            raise job.error
        events: list[Event] = [job.guide.events.popleft() for _ in range(len(job.guide.events))]
        if logprobs := job.logprobs[self._logprobs :]:
            self._logprobs += len(logprobs)
            events.append(Logprobs(logprobs))
        if done and not self.closed:
            self.closed = True
            events.append(job.result())
        if events and self._prompt_scored:
            self._prompt_scored = False
            events.insert(0, PromptLogprobs(job.prompt_logprobs or []))
        return events

    def events(self) -> Generator[Event, None, None]:
        with closing(self.pieces()) as pieces:
            for _ in pieces:
                yield from self.read()
        yield from self.read()

    def pieces(self) -> Generator[str, None, None]:
        """The text as the model writes it, in place of the events."""
        return self._generator.stream(self.job)

    def result(self) -> Completion:
        return self._generator.complete([self.job])[0]

    async def apieces(self) -> AsyncGenerator[str, None]:
        async with aclosing(changes(self._generator.driver, [self.job], stream=True)) as waits:
            async for _ in waits:
                while self.job.pieces:
                    yield self.job.pieces.popleft()

    async def aresult(self) -> Completion:
        async with aclosing(changes(self._generator.driver, [self.job], stream=False)) as waits:
            await anext(waits)
        return self.job.result()

    def cancel(self) -> None:
        self.job.cancel()


async def changes(driver: Driver, jobs: Sequence[Job], stream: bool) -> AsyncGenerator[None, None]:
    """Runs the jobs, and yields when one has new text (if `stream`), has failed, or when all are done.

    The steps run in the driver's thread. Leaving, also by cancellation, frees the jobs' slots.
    """
    import asyncio  # a caller that is here has loaded it, and no other should wait for it

    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def listen(job: Job) -> None:
        def notify() -> None:
            if job.done or (stream and job.pieces):
                try:
                    loop.call_soon_threadsafe(changed.set)
                except RuntimeError:  # the loop has closed
                    job.cancel()

        job.notify = notify

    try:
        for job in jobs:
            listen(job)
        driver.submit(jobs)
        while True:
            changed.clear()
            done = all(job.done for job in jobs)
            if error := next((job.error for job in jobs if job.error), None):
                raise error
            if done or (stream and any(job.pieces for job in jobs)):
                yield
                if done:
                    return
            else:
                await changed.wait()
    finally:
        for job in jobs:
            job.notify = lambda: None  # ends a reference cycle, so the memory goes now
            job.cancel()
