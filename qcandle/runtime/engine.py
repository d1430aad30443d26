"""Tokens in, logits out: sequences, their KV cache pages, and steps on a backend."""

import operator
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from qcandle.base import system
from qcandle.base.errors import ContextError, NonFiniteError, QcandleError
from qcandle.kernels.backend import PAGE, Backend, Batch, Page, Span
from qcandle.program.ops import Embed, Program

ROLLBACK = PAGE
"""Sliding-window layers keep this many positions beyond their window, so a short rollback costs nothing."""


@dataclass(eq=False)
class Sequence:
    """The tokens whose keys and values are cached. Its memory is freed with it."""

    tokens: list[int] = field(default_factory=list)
    pages: dict[int | None, list[Page]] = field(default_factory=dict)
    shared: int = 0  # another sequence may read this many of the first pages, so they are copied before a write

    def reusable(self, tokens: list[int]) -> int:
        """How many of the first of `tokens` this sequence can supply."""
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        return self._keepable(next((i for i, (a, b) in pairs if a != b), min(len(tokens), len(self.tokens))))

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens, or none if sliding-window layers no longer hold what precedes them."""
        length = self._keepable(min(length, len(self.tokens)))
        del self.tokens[length:]
        for pages in self.pages.values():
            del pages[-(-length // PAGE) :]
        self.shared = min(self.shared, -(-length // PAGE))

    def fork(self, length: int) -> "Sequence":
        """A new sequence that shares this one's pages, truncated to `length`."""
        twin = Sequence(self.tokens.copy(), {window: pages.copy() for window, pages in self.pages.items()})
        twin.truncate(length)
        twin.shared = -(-len(twin.tokens) // PAGE)
        self.shared = max(self.shared, twin.shared)
        return twin

    def _keepable(self, length: int) -> int:
        for window, pages in self.pages.items():
            oldest = max(0, min(length - 1, length + 1 - (window or length + 1)))
            if length and pages[oldest // PAGE] is None:
                return 0
        return length


@dataclass
class Feed:
    """Tokens to append to a sequence. The last `outputs` of them get logits."""

    sequence: Sequence
    tokens: list[int]
    outputs: int = 1


class Engine:
    """Thread-safe, but each sequence belongs to one caller at a time."""

    def __init__(self, program: Program, backend: Backend, context: int) -> None:
        tables = [op for op in program.ops if isinstance(op, Embed)]
        self.program, self.backend = program, backend
        self.context = min([context] + [op.table.rows for op in tables if op.index == "position"])
        self.vocabulary = program.result.width
        self._token_rows = min(op.table.rows for op in tables if op.index == "token")
        self._windows, self._lock, self._closed = program.windows, threading.Lock(), False
        system.renew_lock_after_fork(self, threading.Lock)

    def step(self, feeds: list[Feed], progress: Callable[[float], None] | None = None) -> list[np.ndarray]:
        """float32 [outputs, vocabulary] for each feed. Any number of tokens is run in batches that the backend holds.

        After an interruption each sequence holds the batches that finished. If logits are not finite, the sequences
        that they belong to are emptied, and `NonFiniteError` is raised.
        """
        results: list[list[np.ndarray]] = [[] for _ in feeds]
        for parts in self._batches([self._checked(feed) for feed in feeds]):
            logits = self._run([part for _, part in parts])
            for index, part in parts:
                results[index].append(logits[: part.outputs])
                logits = logits[part.outputs :]
            if progress:
                progress(sum(len(part.tokens) for _, part in parts))
        empty = np.empty((0, self.vocabulary), np.float32)
        joined = [parts[0] if len(parts) == 1 else np.concatenate([empty, *parts]) for parts in results]
        broken = [feed for feed, logits in zip(feeds, joined, strict=True) if not np.isfinite(logits).all()]
        for feed in broken:
            feed.sequence.truncate(0)
        if broken:
            raise NonFiniteError
        return joined

    def logits(self, tokens: Iterable[int]) -> np.ndarray:
        """float32 [tokens, vocabulary], from position 0."""
        tokens = list(tokens)
        return self.step([Feed(Sequence(), tokens, len(tokens))])[0]

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self.backend.close()

    def _checked(self, feed: Feed) -> Feed:
        try:
            tokens = [operator.index(token) for token in feed.tokens]
        except TypeError:
            raise QcandleError("Token ids must be integers. Use the tokenizer's encode() to get them.") from None
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._token_rows:
                raise QcandleError(f"Token id {token} is out of range: this model has ids 0 to {self._token_rows - 1}.")
        if len(feed.sequence.tokens) + len(tokens) > self.context:
            raise ContextError(len(feed.sequence.tokens) + len(tokens), self.context)
        return Feed(feed.sequence, tokens, feed.outputs)

    def _batches(self, feeds: list[Feed]) -> list[list[tuple[int, Feed]]]:
        """The feeds cut to fit the backend's batches, each part with its feed's index."""
        batches: list[list[tuple[int, Feed]]] = []
        room = 0
        for index, feed in enumerate(feeds):
            start = 0
            while start < len(feed.tokens):
                if not room:
                    batches.append([])
                    room = self.backend.max_tokens
                tokens = feed.tokens[start : start + room]
                start, room = start + len(tokens), room - len(tokens)
                outputs = min(len(tokens), max(0, feed.outputs - (len(feed.tokens) - start)))
                batches[-1].append((index, Feed(feed.sequence, tokens, outputs)))
        return batches

    def _run(self, feeds: list[Feed]) -> np.ndarray:
        with self._lock:
            if self._closed:
                raise QcandleError("The model is closed. Load it again.")
            logits = self.backend.run(Batch([self._span(feed) for feed in feeds]))
        for feed in feeds:
            sequence = feed.sequence
            sequence.tokens += feed.tokens
            for window, pages in sequence.pages.items():
                expired = max(0, len(sequence.tokens) - window - ROLLBACK) // PAGE if window else 0
                pages[:expired] = [None] * expired
        return logits

    def _span(self, feed: Feed) -> Span:
        """Gives the sequence pages of its own for the positions that are about to be written."""
        sequence, start = feed.sequence, len(feed.sequence.tokens)
        first, needed = start // PAGE, -(-(start + len(feed.tokens)) // PAGE)
        for window in self._windows:
            pages = sequence.pages.setdefault(window, [])
            del pages[-(-start // PAGE) :]  # left by an interrupted step
            if first < min(sequence.shared, len(pages)):
                pages[first] = self.backend.new_page(window, pages[first])
            pages += [self.backend.new_page(window) for _ in range(needed - len(pages))]
        sequence.shared = min(sequence.shared, first)
        return Span(feed.tokens, start, feed.outputs, sequence.pages)
