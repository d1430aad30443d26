"""One generation: turns rows of logits into tokens and text, and knows when to stop."""

import time
from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.runtime.request import Request
from qcandle.runtime.sequence import Sequence
from qcandle.tasks.generation.markers import MarkerScanner
from qcandle.tasks.generation.result import Completion, FinishReason, Logprob
from qcandle.tasks.generation.sampler import Sampler, log_normalizer, top_tokens
from qcandle.tasks.generation.settings import SamplingSettings
from qcandle.text.decoder import Decoder
from qcandle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from qcandle.tasks.generation.grammar import Matcher


def _message_starts(prompt: list[int], tokenizer: Tokenizer) -> list[int]:
    """Templates open a message with a control token. One that closes a message just before the next is left out."""
    marks = [index for index, token in enumerate(prompt) if token in tokenizer.control_ids]
    pairs = zip(marks, [*marks[1:], len(prompt) + 2], strict=False)
    return [mark for mark, following in pairs if following > mark + 2 or prompt[mark] not in tokenizer.end_ids]


class Job(Request):
    """Any one thread may also read `pieces` and `result`."""

    def __init__(
        self,
        prompt: list[int],
        settings: SamplingSettings,
        context: int,
        decoder: Decoder,
        tokenizer: Tokenizer,
        matcher: "Matcher | None" = None,
    ) -> None:
        super().__init__(prompt, _message_starts(prompt, tokenizer))
        self.sampler = Sampler(settings, len(prompt))
        self.cached, self.constrained = 0, matcher is not None
        self.pieces: deque[str] = deque()  # text that has not been read
        self.logprobs: list[Logprob] = []
        self.backlog: int | None = None  # with this many unread pieces the job is paused
        self._settings, self._decoder, self._matcher = settings, decoder, matcher
        self._end_ids, self._vocabulary = tokenizer.end_ids, len(tokenizer)  # further rows of logits are padding
        self._limit = context if settings.max_tokens is None else min(context, len(prompt) + settings.max_tokens)
        self._stops, self._text = MarkerScanner(settings.stop), ""
        self._finish_reason: FinishReason | None = None if self.room else "length"
        self._started = self._first_token = self._last_token = 0.0

    @property
    def done(self) -> bool:
        return bool(self._finish_reason or self.error)

    @property
    def paused(self) -> bool:
        return self.backlog is not None and len(self.pieces) >= self.backlog

    @property
    def room(self) -> int:
        return self._limit - len(self.tokens)

    def start(self, sequence: Sequence) -> None:
        super().start(sequence)
        if not self._started:
            self.cached, self._started = len(sequence.tokens), time.perf_counter()
            self.notify()

    def advance(self, rows: np.ndarray, draft: list[int]) -> None:
        """Each row after the first is valid only if the draft token before it is accepted."""
        for index, logits in enumerate(rows):
            if self.done or (index and self.tokens[-1] != draft[index - 1]):
                break
            self._choose(logits[: self._vocabulary])
        self.notify()

    def cancel(self) -> None:
        self.fail(QcandleError("Generation was cancelled."))

    def result(self) -> Completion:
        if self.error:
            raise self.error
        return self.so_far()

    def so_far(self) -> Completion:
        return Completion(
            text=self._text,
            tokens=self.tokens[self.prompt_length :],
            finish_reason=self._finish_reason or "length",
            prompt_tokens=len(self.source.tokens) if self.source else self.prompt_length,
            cached_tokens=0 if self.source else self.cached,
            prompt_seconds=max(0.0, self._first_token - self._started),
            generation_seconds=self._last_token - self._first_token,
            logprobs=None if self._settings.logprobs is None else self.logprobs,
        )

    def _choose(self, logits: np.ndarray) -> None:
        alternatives = self._settings.logprobs
        scores = None if alternatives is None else logits - log_normalizer(logits)
        if self._matcher:
            self._matcher.forbid(logits)
        token = self.sampler.sample(logits, self.tokens)
        self._last_token = time.perf_counter()
        self._first_token = self._first_token or self._last_token
        if token in self._end_ids:
            self._write("", "stop")
            return
        if scores is not None:
            best = sorted(top_tokens(scores, alternatives), key=lambda other: -scores[other]) if alternatives else []
            top = {int(other): float(scores[other]) for other in best[:alternatives]}
            self.logprobs.append(Logprob(token, float(scores[token]), top))
        self.tokens.append(token)
        complete = self._matcher and self._matcher.take(token)
        self._write(self._decoder.feed(token), "stop" if complete else None if self.room else "length")

    def _write(self, piece: str, reason: FinishReason | None) -> None:
        piece = self._stops.feed(piece + self._decoder.flush() if reason else piece, final=bool(reason))
        if piece:
            self._text += piece
            self.pieces.append(piece)
        self._finish_reason = "stop" if self._stops.found else reason  # last: a reader may now leave
