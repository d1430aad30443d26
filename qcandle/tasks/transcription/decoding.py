"""One attempt to decode one window, under Whisper's rules for timestamps.

    <|0.00|> text <|4.20|> <|4.60|> text <|9.00|> <|9.40|> end

A segment is text between two timestamps. A last one that opens no text says that speech goes on past the window.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from qcandle.runtime.encoder_input import EncoderInput
from qcandle.runtime.request import Request
from qcandle.runtime.sequence import Sequence
from qcandle.tasks.transcription.tokens import WhisperTokens

LATEST_START = 50  # of the first segment, in positions: one second


@dataclass
class Span:
    """A segment within its window, in the encoder's positions."""

    start: int
    tokens: list[int]
    end: int = 0  # until it is closed, which is after its start


def log_sum_exp(logits: np.ndarray) -> float:
    peak = logits.max(initial=-np.inf)
    return float(peak + np.log(np.exp(logits - peak).sum())) if peak > -np.inf else -np.inf


class Decoding(Request):
    def __init__(
        self, vocabulary: WhisperTokens, source: EncoderInput, prompt: list[int], prefix: list[int], longest: int,
        temperature: float,
    ) -> None:  # fmt: skip
        """The first segment starts with the text `prefix`. Sampling is seeded, so a recording always gives one text."""
        super().__init__([*prompt, vocabulary.first_timestamp, *prefix] if prefix else prompt)
        self.source, self.temperature = source, temperature
        self.spans = [Span(0, prefix.copy())] if prefix else []
        self.ended = False  # by the end token
        self._vocabulary, self._longest, self._logprob = vocabulary, longest, 0.0
        self._random = np.random.default_rng(round(100 * temperature))

    @property
    def done(self) -> bool:
        return self.ended or len(self.tokens) >= self._longest or self.error is not None

    @property
    def paused(self) -> bool:
        return False

    @property
    def avg_logprob(self) -> float:
        return self._logprob / (len(self.tokens) - self.prompt_length + 1)

    @property
    def compression_ratio(self) -> float:
        """High for text that repeats itself."""
        text = self._vocabulary.tokenizer.decode(token for span in self.spans for token in span.tokens).strip().encode()
        return len(text) / len(zlib.compress(text))

    def release(self) -> Sequence:
        """Nothing is left for the prefix cache, where it would keep the window's keys and values."""
        super().release().clear()
        return Sequence()

    def advance(self, rows: np.ndarray, draft: list[int]) -> None:
        vocabulary, logits = self._vocabulary, self._allowed(rows[0])
        scores = logits + self.temperature * self._random.gumbel(size=len(logits)) if self.temperature else logits
        token = int(scores.argmax())  # the Gumbel-max trick
        self._logprob += float(logits[token]) - log_sum_exp(logits)
        if token == vocabulary.end:
            self.ended = True
            return
        if token < vocabulary.end:
            self.spans[-1].tokens.append(token)
        elif self.spans and not self.spans[-1].end:
            self.spans[-1].end = token - vocabulary.first_timestamp
        else:
            self.spans.append(Span(token - vocabulary.first_timestamp, []))
        self.tokens.append(token)

    def _allowed(self, row: np.ndarray) -> np.ndarray:
        """The logits, with -inf for the tokens that may not come next."""
        vocabulary, span = self._vocabulary, self.spans[-1] if self.spans else None
        words, times = slice(vocabulary.end + 1), slice(vocabulary.first_timestamp, vocabulary.size)
        if span is None:
            allowed = [slice(times.start, times.start + LATEST_START + 1)]
        elif span.end:
            allowed = [slice(vocabulary.end, words.stop), slice(times.start + span.end, times.stop)]
        else:
            allowed = [words, slice(times.start + span.start + 1, times.stop)] if span.tokens else [words]
        logits = np.full(vocabulary.size, -np.inf, np.float32)
        for ids in allowed:
            logits[ids] = row[ids]
        logits[vocabulary.suppressed] = -np.inf
        if log_sum_exp(logits[times]) > logits[words].max():  # no one timestamp need be likely for some one to be
            logits[words] = -np.inf
        return logits
