"""The engine and the scheduler for a model in stages: several steps are in flight, and lost state is recomputed."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from qcandle.base.errors import OutOfMemoryError, StateLostError, UnavailableError
from qcandle.base.report import log
from qcandle.runtime.engine import Engine, Feed, Outputs, Step
from qcandle.runtime.request import Request
from qcandle.runtime.scheduler import SHARED_CHUNK, Scheduler, Speculation
from qcandle.runtime.stages import Pipeline

MOST_LOSSES = 3
"""A request fails when a stage has stopped under it this many times, since it may be the cause."""


class StagedEngine(Engine):
    """A sequence holds its tokens from when they are sent."""

    def __init__(self, pipeline: Pipeline, context: int) -> None:
        super().__init__(pipeline.program, pipeline, context)
        self.pipeline, self.stages, self._recovered = pipeline, len(pipeline.stages), False

    def run(self, feeds: list[Feed], progress: Callable[[float], None] | None = None) -> list[Outputs]:
        """Feeds that start from nothing are run again if a stage stops."""
        for _ in range(0 if any(feed.sequence.tokens for feed in feeds) else MOST_LOSSES - 1):
            try:
                return super().run(feeds, progress)
            except StateLostError as error:
                log.warning("%s Starting the stages again.", error)
                for feed in feeds:
                    feed.sequence.clear()
        return super().run(feeds, progress)

    def send(self, feeds: list[Feed]) -> Callable[[], list[np.ndarray]]:
        """`step` in two halves. The second waits for the outputs."""
        feeds, main = self._prepared(feeds), next(iter(self.outputs))
        steps = list(super()._steps(feeds))
        return lambda: [outputs[main] for outputs in self._results(feeds, steps, None)]

    def trim(self, states: int = 0) -> bool:
        with self._lock:
            freed = super().trim(states)
            if not self._closed:
                self.pipeline.flush()
            return freed

    def _prepared(self, feeds: list[Feed]) -> list[Feed]:
        for engine in (self, self.encoder):
            if isinstance(engine, StagedEngine):
                engine._recover()
        return super()._prepared(feeds)

    def _recover(self) -> None:
        with self._lock:
            if self.pipeline.broken and not self._closed:
                self._recovered = True
                self.store.mark_lost()
                self._fixed.clear()
                self.pipeline.restart()

    def _steps(self, feeds: list[Feed]) -> Iterator[Step]:
        """Keeps a batch in each stage."""
        steps = super()._steps(feeds)
        ahead = deque(itertools.islice(steps, self.stages))
        while ahead:
            yield ahead.popleft()
            ahead.extend(itertools.islice(steps, 1))

    def _reserve(self, feed: Feed) -> list:
        if self._recovered and any(block.lost for block in feed.sequence.blocks()):
            raise StateLostError("A stage has stopped, and the state of this text went with it.")
        return super()._reserve(feed)


class PipelinedScheduler(Scheduler):
    """The running requests form a group for each stage, and a group's next step is sent when its logits are back.

    A chunk of a prompt waits for no logits, so one long prompt also fills the stages.
    """

    def __init__(self, engine: StagedEngine, slots: int, speculator: Speculation | None = None) -> None:
        super().__init__(engine, slots, speculator)
        self._staged, self._drafting = engine, False
        self._flights: deque[tuple[dict[Request, Feed], Callable[[], list[np.ndarray]]]] = deque()
        self._losses = weakref.WeakKeyDictionary[Request, int]()

    def _free_to_step(self) -> list[Request]:
        awaited = {request for feeds, _ in self._flights for request, feed in feeds.items() if feed.outputs}
        return [request for request in self.running if request not in awaited]

    def _shares(self, active: list[Request]) -> dict[Request, int]:
        group = -(-sum(not request.paused for request in self.running) // self._staged.stages)
        shares = super()._shares(active[:group])
        tokens = sum(request.unread for request in shares)
        chunk = max(SHARED_CHUNK, -(-tokens // self._staged.stages))  # a prompt that fits one step would use one stage
        return {request: min(count, chunk) for request, count in shares.items()}

    def _speculate(self, speculator: Speculation, request: Request, feed: Feed) -> None:
        """A draft's cost is timed, so its step is waited for."""
        if self._flights or len(self.running) > 1 or request.unread > 1:
            self._run({request: feed})
            return
        self._drafting = True
        try:
            super()._speculate(speculator, request, feed)
        finally:
            self._drafting = False

    def _run(self, feeds: dict[Request, Feed]) -> None:
        self._encode_images(feeds)
        if feeds:
            try:
                self._flights.append((feeds, self._staged.send(list(feeds.values()))))
            except OutOfMemoryError as error:
                if not self._flights:  # only state that is at rest can be given up
                    self._make_room(error, list(feeds))
                while self._flights:
                    self._receive()
            except Exception as error:
                self._fail(feeds, error)
        if self._flights and (self._drafting or not feeds or len(self._flights) >= self._staged.stages):
            self._receive()

    def _receive(self) -> None:
        feeds, wait = self._flights.popleft()
        try:
            results = dict(zip(feeds, wait(), strict=True))
        except Exception as error:
            self._fail(feeds, error)
            return
        feeds = {request: feed for request, feed in feeds.items() if not request.done}
        self._advance(feeds, [results[request] for request in feeds])

    def _fail(self, feeds: dict[Request, Feed], error: Exception) -> None:
        if not isinstance(error, StateLostError):
            super()._fail(feeds, error)
            return
        log.warning("%s Starting the stages again.", error)
        self._flights.clear()
        with self._engine.lock:
            self._engine.store.prefixes.clear()
        for request in self.running:
            request.sequence.clear()
            self._losses[request] = self._losses.get(request, 0) + 1
            if self._losses[request] >= MOST_LOSSES:
                request.fail(UnavailableError(f"{error} That has happened {MOST_LOSSES} times during this request."))
