"""Continuous batching: each step decodes every running request, and the prompts share a chunk of prefill.

The scheduler has no thread. Whoever waits for a request runs the steps, and those advance everybody's requests.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from qcandle.base import system
from qcandle.base.errors import NonFiniteError, OutOfMemoryError, QcandleError
from qcandle.program.state import PAGE
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.request import Request
from qcandle.runtime.sequence import common_length, thinned

SHARED_CHUNK = 64
"""Prompt tokens in a CPU step that others are waiting on."""

MOST_OUTPUTS = 128
"""Rows of logits that one request gets from a step, when its prompt is scored."""

SPARE_STATES = 4
"""Recurrent states that stay allocated between requests for the draft tokens, each of which needs one."""

CHECKPOINT_INTERVAL = 1024
"""Recurrent state is also kept after every this many tokens."""


class Speculation(Protocol):
    def prepare(self, request: Any, feed: Feed, alone: bool) -> None: ...

    def draft(self, request: Any, most: int) -> list[int]: ...

    def observe(self, checked: int, produced: list[int], grew: bool) -> None: ...


class Scheduler:
    """Thread-safe."""

    def __init__(self, engine: Engine, slots: int, speculator: Speculation | None = None) -> None:
        self.slots, self._engine, self._speculator = slots, engine, speculator
        self.waiting: deque[Request] = deque()  # anybody appends; only the thread that steps removes
        self.running: list[Request] = []  # the oldest first
        self._usable_slots = slots  # fewer from when memory runs short until a request ends
        self._followers: dict[Request, tuple[Request, int]] = {}  # each waits until another has read a shared prefix
        self._longest_draft = 0  # so far; a recurrent model's grows by a token at a time, as does its memory
        self._swept = 0  # the queue's length when it was last swept
        self._lock = threading.RLock()
        system.renew_lock_after_fork(self, threading.RLock)

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def run_until(self, ready: Callable[[], object]) -> None:
        while not ready():
            try:
                if self._lock.acquire(timeout=0.01) and not ready():  # meanwhile another thread may do the work
                    self._step()
            finally:
                with contextlib.suppress(RuntimeError):  # not ours; asking the lock leaves Ctrl-C no gap
                    self._lock.release()

    def _step(self) -> None:
        self._retire()
        for request in self._free_to_step():  # drops rejected draft tokens, and what an interrupted step left
            request.sequence.truncate(request.first_output)
        self._admit()
        free = self._free_to_step()
        active = [each for each in free if not (each.paused or each.done or each in self._followers)]
        feeds = {request: self._feed(request, count) for request, count in self._shares(active).items() if count}
        for request, feed in feeds.items():
            if self._speculator and not request.frugal:
                self._speculator.prepare(request, feed, len(feeds) == 1)
        if self._speculator and len(feeds) == 1:  # a batch already uses the arithmetic that a draft would
            self._speculate(self._speculator, *feeds.popitem())
        else:
            self._run(feeds)
        self._retire()

    def _free_to_step(self) -> list[Request]:
        return self.running

    def _shares(self, active: list[Request]) -> dict[Request, int]:
        """Tokens for each. The oldest prompt is sure of half the chunk; the rest goes to the shortest first."""
        shares = {request: 1 for request in active if request.unread == 1}
        if readers := [request for request in active if request.unread > 1]:
            crowded = shares and self._engine.backend.device == "cpu"
            room = SHARED_CHUNK if crowded else max(self._engine.backend.max_tokens - len(shares), SHARED_CHUNK)
            shares[readers[0]] = min(readers[0].unread, room // 2)
            room -= shares[readers[0]]
            for request in sorted(readers, key=lambda request: request.unread):
                count = min(request.unread - shares.get(request, 0), room)
                shares[request], room = shares.get(request, 0) + count, room - count
        return shares

    def _feed(self, request: Request, count: int) -> Feed:
        start = len(request.sequence.tokens)
        stop = self._engine.inseparable(request.tokens, min(start + count, request.first_output + MOST_OUTPUTS)).stop
        feed = Feed(request.sequence, request.tokens[start:stop], max(0, stop - request.first_output))
        feed.source, feed.shortlist = request.source, request.shortlist
        if self._engine.store.most_checkpoints and not request.frugal:
            feed.checkpoints = request.checkpoints | {-(-(start + 1) // CHECKPOINT_INTERVAL) * CHECKPOINT_INTERVAL}
        return feed

    def _speculate(self, speculator: Speculation, request: Request, feed: Feed) -> None:
        length = len(request.tokens)
        if request.unread > 1 or length == request.prompt_length or request.frugal:
            self._run({request: feed})
            return
        store, held = self._engine.store, self._engine.store.held
        most = min(self._longest_draft + 1, store.most_checkpoints) if store.most_checkpoints else PAGE
        draft = speculator.draft(request, most)
        self._longest_draft = max(self._longest_draft, len(draft))
        draft = list(map(int, draft))  # one that is copied from an image is only its id
        self._run({request: replace(feed, tokens=feed.tokens + draft, outputs=1 + len(draft), rollback=len(draft))})
        speculator.observe(len(draft), request.tokens[length:], store.held > held)

    def _run(self, feeds: dict[Request, Feed]) -> None:
        self._encode_images(feeds)
        try:
            results = self._engine.step(list(feeds.values()))
        except OutOfMemoryError as error:
            self._make_room(error, list(feeds))
        except Exception as error:
            self._fail(feeds, error)
        else:
            self._advance(feeds, results)

    def _encode_images(self, feeds: dict[Request, Feed]) -> None:
        """Takes out the feeds for which that fails."""
        for request, feed in list(feeds.items()):
            try:
                self._engine.encode_images(feed)
            except Exception as error:
                request.fail(error)
                del feeds[request]

    def _fail(self, feeds: dict[Request, Feed], error: Exception) -> None:
        for request in feeds:
            if not (isinstance(error, NonFiniteError) and request.sequence.tokens):
                request.fail(error)

    def _advance(self, feeds: dict[Request, Feed], results: list[np.ndarray]) -> None:
        for (request, feed), rows in zip(feeds.items(), results, strict=True):
            try:
                request.advance(rows, feed.tokens[len(feed.tokens) - len(rows) + 1 :])
            except Exception as error:
                request.fail(error)
            except BaseException:
                request.fail(QcandleError("Generation was interrupted. Ask again."))
                raise

    def _make_room(self, error: OutOfMemoryError, stepping: list[Request]) -> None:
        """The store has evicted every cached prefix. Takes the next least costly measure, and the step is tried again.

        Checkpoints go first, then the state of paused requests, then that of the youngest, which waits and is
        recomputed. A request fails only when it does not fit alone.
        """
        holders = [request for request in self.running if request.sequence.tokens or request in stepping]
        if not all(request.frugal for request in holders):
            for request in holders:
                request.frugal = True
                request.sequence.drop_checkpoints()
        elif paused := [request for request in holders if request not in stepping and request.paused]:
            paused[0].sequence.clear()
        elif len(holders) > 1:
            holders[-1].sequence.clear()
            self.running = [request for request in self.running if request is not holders[-1]]
            self.waiting.appendleft(holders[-1])
            self._usable_slots = len(holders) - 1
        else:
            holders[0].sequence.clear()
            holders[0].fail(error.with_traceback(None))

    def _admit(self) -> None:
        for request, (leader, length) in list(self._followers.items()):
            if len(leader.sequence.tokens) >= length or leader not in self.running:
                del self._followers[request]
                self._start(request)
        while self.waiting and sum(not request.paused for request in self.running) < self._usable_slots:
            request = self.waiting[0]
            if not request.done and request not in self.running:
                self.running = [*self.running, request]
                self._start(request)
            self.waiting.popleft()

    def _start(self, request: Request) -> None:
        """Gives it the longest prefix that has been read, or has it wait for a longer one that is being read."""
        store, prompt = self._engine.store, request.tokens[: request.first_output]
        with self._engine.lock:
            try:
                store.check_fits(len(request.tokens), len(request.source.tokens) if request.source else 0)
            except OutOfMemoryError as error:
                request.fail(error.with_traceback(None))
                return
            sequence, seen = store.prefixes.start(
                prompt, (other.sequence for other in self.running), request.source_key
            )
        for other in self.running:
            if other is not request and other.unread > 1 and not (other in self._followers or other.paused):
                shared = common_length(other.tokens, prompt) if other.source_key == request.source_key else 0
                if shared > len(other.sequence.tokens) and shared >= len(sequence.tokens) + PAGE:
                    other.checkpoints.add(shared)
                    self._followers[request] = other, shared
                    return
        if seen >= len(sequence.tokens) + PAGE:  # two prompts part here, so more may
            request.checkpoints.add(seen)
        ahead = (length for length in request.checkpoints if length > len(sequence.tokens))
        request.checkpoints = set(thinned(ahead, len(request.tokens), store.most_checkpoints))
        request.start(sequence)

    def _retire(self) -> None:
        for request in [request for request in self.running if request.done]:
            self.running = [other for other in self.running if other is not request]
            self._followers.pop(request, None)
            self._usable_slots = self.slots
            with self._engine.lock:
                self._engine.store.keep(request.release(), self.slots)
            if not (self.running or self.waiting):
                self._longest_draft = min(self._longest_draft, SPARE_STATES)
                self._engine.trim(self._longest_draft)
        if len(self.waiting) >= 2 * self._swept + self.slots:  # requests that left the queue must not pile up in it
            for request in [request for request in self.waiting.copy() if request.done]:
                self.waiting.remove(request)
            self._swept = len(self.waiting)
        self._swept = min(self._swept, len(self.waiting))
