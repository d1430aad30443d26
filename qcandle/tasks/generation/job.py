"""One generation: turns rows of logits into tokens and text, and knows when to stop."""

import json
import time
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.kernels.backend import SHORTLIST
from qcandle.runtime.request import Request
from qcandle.runtime.sequence import Sequence
from qcandle.tasks.generation.guide import Guide
from qcandle.tasks.generation.markers import MarkerScanner
from qcandle.tasks.generation.marks import Marks
from qcandle.tasks.generation.restrictions import Restrictions
from qcandle.tasks.generation.result import Completion, FinishReason, Logprob
from qcandle.tasks.generation.sampler import Sampler, log_normalizer, top_tokens
from qcandle.tasks.generation.schemas import TypedSchema
from qcandle.tasks.generation.settings import SamplingSettings
from qcandle.text.decoder import Decoder
from qcandle.text.tokenizer import Tokenizer


def _message_starts(prompt: list[int], tokenizer: Tokenizer) -> list[int]:
    """Templates open a message with a control token. One that closes a message just before the next is left out."""
    marks = [index for index, token in enumerate(prompt) if token in tokenizer.control_ids]
    pairs = zip(marks, [*marks[1:], len(prompt) + 2], strict=False)
    return [mark for mark, following in pairs if following > mark + 2 or prompt[mark] not in tokenizer.end_ids]


def _parsed(text: str, schema: Any) -> Any:
    """A class's validators may refuse what its schema allows."""
    try:
        return schema.adapter.validate_json(text) if isinstance(schema, TypedSchema) else json.loads(text)
    except (ValueError, RecursionError) as error:
        if isinstance(schema, TypedSchema):
            log.warning("The answer is not valid for its class, so `parsed` is None: %s", error)
        return None


def _spread(shortlists: np.ndarray, vocabulary: int) -> np.ndarray:
    """Rows of logits in which the tokens that are not listed cannot be chosen."""
    rows = np.full((len(shortlists), vocabulary), -np.inf, np.float32)
    np.put_along_axis(rows, shortlists[:, 0].astype(np.intp), shortlists[:, 1], 1)
    return rows


class Job(Request):
    """Any one thread may also read `pieces` and `result`."""

    def __init__(
        self,
        prompt: list[int],
        settings: SamplingSettings,
        context: int,
        decoder: Decoder,
        tokenizer: Tokenizer,
        guide: Guide,
        scored_from: int | None = None,
    ) -> None:
        """The tokens of the prompt from position `scored_from` on, which is at least 1, get log-probabilities too."""
        super().__init__(prompt, _message_starts(prompt, tokenizer))
        self.sampler = Sampler(settings, len(prompt))
        self.cached, self.guide = 0, guide
        self.pieces: deque[str] = deque()  # text that has not been read
        self.logprobs: list[Logprob] = []
        self.backlog: int | None = None  # with this many unread pieces the job is paused
        self.prompt_logprobs: list[Logprob] | None = None if scored_from is None else []
        self._unscored = len(prompt) if scored_from is None else scored_from  # the next position to score
        self.checkpoints.add(self._unscored - 1)
        self._settings, self._decoder, self._restrictions = settings, decoder, Restrictions(settings, tokenizer)
        self._vocabulary = len(tokenizer)  # further rows of logits are padding
        self._end_logprob: Logprob | None = None
        self._limit = context if settings.max_tokens is None else min(context, len(prompt) + settings.max_tokens)
        marks = Marks(tokenizer, guide.marks.by_token)  # and those of the stop strings, which only the scanner sees
        self._stop_strings = {each: stop for stop in settings.stop for each in (stop, marks.marked(stop)) if each}
        self._stops, self._text, self._marks = MarkerScanner(list(self._stop_strings)), "", marks.by_token
        self._hidden = {ord(mark): None for token, mark in self._marks.items() if token not in guide.marks.by_token}
        self._finish_reason: FinishReason | None = None if self.room or self._unscored < len(prompt) else "length"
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

    @property
    def first_output(self) -> int:
        return self._unscored - 1 if self._unscored < self.prompt_length else len(self.tokens) - 1

    @property
    def shortlist(self) -> int:
        if self._settings.logprobs is not None or self._unscored < self.prompt_length or self.guide.constrains:
            return 0
        read = self.sampler.most_read(len(self.tokens)) + self._restrictions.most_forbidden
        return self._vocabulary if read <= SHORTLIST else 0

    def start(self, sequence: Sequence) -> None:
        super().start(sequence)
        if not self._started:
            self.cached, self._started = len(sequence.tokens), time.perf_counter()
            self.notify()

    def advance(self, rows: np.ndarray, draft: list[int]) -> None:
        """Each row after the first is valid only if the draft token before it is accepted."""
        if rows.ndim == 3:
            rows = _spread(rows, self._vocabulary)
        if self._unscored < self.prompt_length:
            rows = self._score(rows)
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
        result = Completion(
            text=self._text,
            tokens=self.tokens[self.prompt_length :],
            finish_reason=self._finish_reason or "length",
            prompt_tokens=len(self.source.tokens) if self.source else self.prompt_length,
            cached_tokens=0 if self.source else self.cached,
            prompt_seconds=max(0.0, self._first_token - self._started),
            generation_seconds=self._last_token - self._first_token,
            logprobs=None if self._settings.logprobs is None else self.logprobs,
            content=self._text,
            stop=self._stop_strings.get(self._stops.marker or ""),
            prompt_logprobs=self.prompt_logprobs,
            end_logprob=self._end_logprob,
        )
        result, schema = self.guide.completed(result), self._settings.json_schema
        answered = schema is not None and result.finish_reason == "stop" and not result.stop
        return replace(result, parsed=_parsed(result.content, schema)) if answered else result

    def _score(self, rows: np.ndarray) -> np.ndarray:
        """Takes the rows that predict tokens of the prompt, and returns the rest."""
        assert self.prompt_logprobs is not None
        tokens = self.tokens[self._unscored : self._unscored + len(rows)]
        for token, logits in zip(tokens, rows[:, : self._vocabulary], strict=False):
            self.prompt_logprobs.append(self._logprob(token, logits - log_normalizer(logits)))
            self._unscored += 1
        if self._unscored == self.prompt_length and not self.room:
            self._first_token = self._last_token = time.perf_counter()
            self._finish_reason = "length"
        return rows[len(tokens) :]

    def _logprob(self, token: int, scores: np.ndarray) -> Logprob:
        count = self._settings.logprobs
        best = sorted(top_tokens(scores, count), key=lambda other: -scores[other])[:count] if count else []
        return Logprob(int(token), float(scores[token]), {int(other): float(scores[other]) for other in best})

    def _choose(self, logits: np.ndarray) -> None:
        scores = None if self._settings.logprobs is None else logits - log_normalizer(logits)
        self.guide.forbid(logits)
        self._restrictions.forbid(logits, self.tokens, len(self.tokens) - self.prompt_length)
        token = self.sampler.sample(logits, self.tokens)
        self._last_token = time.perf_counter()
        self._first_token = self._first_token or self._last_token
        if token in self._restrictions.end_ids:
            self._end_logprob = None if scores is None else self._logprob(token, scores)
            self._write("", "stop")
            return
        if scores is not None:
            self.logprobs.append(self._logprob(token, scores))
        self.tokens.append(token)
        complete = self.guide.take(token)
        piece = self._decoder.feed(token)
        self._write(self._marks.get(token, piece), "stop" if complete else None if self.room else "length")

    def _write(self, piece: str, reason: FinishReason | None) -> None:
        piece = self._stops.feed(piece + self._decoder.flush() if reason else piece, final=bool(reason))
        piece, held = piece.translate(self._hidden), "" if self._stops.found else self._stops.held
        reason = "stop" if self._stops.found else reason
        if self.guide.read(piece, held.translate(self._hidden), bool(reason)):
            reason = "stop"
        if piece := self.guide.marks.spelled(piece):
            self._text += piece
            self.pieces.append(piece)
        self._finish_reason = reason  # last: a reader may now leave
