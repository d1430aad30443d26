"""Sources of draft tokens for speculative decoding. A rejected one costs time and nothing else.

Drafters recognize a generation by its list of tokens, which only ever grows.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence
from qcandle.tasks.generation.sampler import Sampler, log_normalizer


class DraftToken(NamedTuple):
    token: int
    confidence: float  # one of a few values; the acceptance rate of each is learned


class Drafter(Protocol):
    def read(self, tokens: list[int], stop: int) -> None:
        """Takes in `tokens[:stop]` ahead of need."""

    def draft(self, tokens: list[int], sampler: Sampler) -> Iterator[DraftToken]:
        """What may follow `tokens`, computed only as far as it is read."""

    def close(self) -> None: ...


class Lookup:
    """Prompt lookup: drafts that the text will go on as it did the last time that it ended this way."""

    _MATCHES = ((12, 0.9), (6, 0.8), (4, 0.6), (3, 0.5), (2, 0.3), (1, 0.1))  # tokens that match, and confidence

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._text = ""  # a character for each token, since strings have a fast search

    def read(self, tokens: list[int], stop: int) -> None:
        if tokens is not self._tokens:
            self._text, self._tokens = "", tokens
        self._text += "".join(map(chr, tokens[len(self._text) : stop]))

    def draft(self, tokens: list[int], sampler: Sampler) -> Iterator[DraftToken]:
        self.read(tokens, len(tokens))
        for length, _ in self._MATCHES:
            if (start := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                break
        else:
            return
        following = tokens[start + length : start + length + 64]
        for offset, token in enumerate(following):
            following.append(token)  # a match that runs into the present repeats
            yield DraftToken(token, next(value for least, value in self._MATCHES if length + offset >= least))

    def close(self) -> None:
        pass


class DraftModel:
    """Drafts with a small model that has the same tokens."""

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        self._engine, self._vocabulary, self._sequence = engine, vocabulary, Sequence()
        self._tokens: list[int] = []
        self._agreed = 0  # the sequence is known to hold this many of `_tokens`

    def read(self, tokens: list[int], stop: int) -> None:
        self._rewind(tokens)
        self._run(tokens[len(self._sequence.tokens) : min(stop, len(tokens) - 1)], 0)

    def draft(self, tokens: list[int], sampler: Sampler) -> Iterator[DraftToken]:
        self._rewind(tokens)
        history = tokens.copy()
        while (rows := self._run(history[len(self._sequence.tokens) :], 1, len(history) - len(tokens))) is not None:
            logits = rows[0, : self._vocabulary]
            if len(logits) < self._vocabulary:  # the two may be padded differently
                logits = np.pad(logits, (0, self._vocabulary - len(logits)), constant_values=-np.inf)
            history.append(sampler.sample(logits, history))
            probability = math.exp(logits[history[-1]] - log_normalizer(logits))
            yield DraftToken(history[-1], (min(int(5 * probability), 4) + 0.5) / 5)

    def close(self) -> None:
        self._engine.close()

    def _rewind(self, tokens: list[int]) -> None:
        """Forgets rejected draft tokens and other texts."""
        held = self._sequence.tokens
        kept = min(self._agreed, len(held)) if tokens is self._tokens else 0
        while kept < min(len(held), len(tokens) - 1) and held[kept] == tokens[kept]:
            kept += 1
        self._sequence.truncate(kept)
        self._agreed, self._tokens = len(held), tokens

    def _run(self, tokens: list[int], outputs: int, rollback: int = 0) -> np.ndarray | None:
        try:
            return self._engine.step([Feed(self._sequence, tokens, outputs, rollback)])[0]
        except QcandleError:  # past its context, or a padding id that it lacks: the main model goes on alone
            return None
