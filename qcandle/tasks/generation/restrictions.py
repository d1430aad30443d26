"""The settings that rule out tokens one by one, beside any grammar."""

import numpy as np

from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError
from qcandle.tasks.generation.marks import spell
from qcandle.tasks.generation.settings import SamplingSettings
from qcandle.text.tokenizer import Tokenizer


class Restrictions:
    def __init__(self, settings: SamplingSettings, tokenizer: Tokenizer) -> None:
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            for token in getattr(settings, name):
                checked_number(name, token, int, 0, len(tokenizer) - 1)
        self.end_ids = frozenset(settings.stop_token_ids) | tokenizer.end_ids
        self._too_early = sorted(self.end_ids if settings.min_tokens else ())
        self._never = sorted(tokenizer.end_ids if settings.ignore_eos else ())
        self._min_tokens, self._allowed = settings.min_tokens, np.array(settings.allowed_token_ids, np.intp)
        self._banned: dict[tuple[int, ...], list[int]] = {}  # a bad word's last token, by those before it
        for word in settings.bad_words:
            for *before, last in filter(None, (spell(tokenizer, space + word.lstrip()) for space in ("", " "))):
                self._banned.setdefault(tuple(before), []).append(last)
        self._lengths = {len(before) for before in self._banned}

    @property
    def most_forbidden(self) -> float:
        """Tokens, at any one position."""
        return np.inf if len(self._allowed) or self._banned else len(self._too_early) + len(self._never)

    def forbid(self, logits: np.ndarray, tokens: list[int], generated: int) -> None:
        """An end token stays possible where a grammar allows nothing else."""
        if len(self._allowed):
            kept = logits[self._allowed]
            logits[:] = -np.inf
            logits[self._allowed] = kept
        for length in self._lengths:
            if length <= generated:
                logits[self._banned.get(tuple(tokens[len(tokens) - length :]), [])] = -np.inf
        if (len(self._allowed) or self._banned) and logits.max() == -np.inf:
            raise QcandleError("allowed_token_ids and bad_words leave no token that may come next. Loosen them.")
        if ends := self._too_early if generated < self._min_tokens else self._never:
            kept, logits[ends] = logits[ends], -np.inf
            if logits.max() == -np.inf:
                logits[ends] = kept
