"""From a draft model's or a head's outputs to a draft token, with as little of the output matrix as the text needs."""

import numpy as np

from qcandle.kernels.reference.stateless import PRIMITIVES
from qcandle.program.drafting import output_product
from qcandle.runtime.engine import Engine, Outputs
from qcandle.tasks.generation.drafters import DraftToken
from qcandle.tasks.generation.sampler import Sampler, log_normalizer

_RARE_ROWS = 256
_RECENT, _MOST_MISSED = 64, 6  # tokens; with more of them missed, as in another script, the whole matrix is used
_LEVELS = 8  # of confidence


def frequent_rows(vocabulary: int) -> int:
    """How many logits a draft computes. Nothing is gained by cutting a small vocabulary."""
    return min(vocabulary // 2, 32768) if vocabulary >= 32000 else vocabulary


class DraftLogits:
    """Where the engine gives the `frequent` logits alone, numpy adds those of the text's rare tokens."""

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        self._vocabulary, frequent = vocabulary, engine.outputs.get("frequent")
        self._product = output_product(engine.program) if frequent else None
        self._frequent, self._rows = frequent.width if frequent else 0, min(engine.vocabulary, vocabulary)
        self._slots: dict[int, int] = {}  # rare token: its row of `_weights`. The most recently used is last
        self._ids = np.zeros(_RARE_ROWS, np.intp)
        self._weights = np.zeros((_RARE_ROWS, self._product.x.width if self._product else 0), np.float32)
        self._tokens: list[int] = []
        self._read, self._missed = 0, list[int]()  # positions of the recent tokens that it could not have drafted

    @property
    def cut_down(self) -> bool:
        """Whether the next draft needs only the frequent logits."""
        return self._product is not None and len(self._missed) <= _MOST_MISSED

    def read(self, tokens: list[int], prompt_length: int) -> None:
        if not self._product:
            return
        if tokens is not self._tokens:
            self._tokens, self._read, self._missed = tokens, 0, []
        start, self._read, new = max(self._read, len(tokens) - 16 * _RARE_ROWS), len(tokens), {}
        for position, token in enumerate(map(int, tokens[start:]), start):
            if self._frequent <= token < self._rows:
                if (slot := self._slots.pop(token, None)) is None:
                    full = len(self._slots) == _RARE_ROWS
                    slot = self._slots.pop(next(iter(self._slots))) if full else len(self._slots)
                    new[slot] = token
                    self._missed += [position] * (position >= prompt_length)
                self._slots[token] = slot
        self._missed = [position for position in self._missed if position >= len(tokens) - _RECENT]
        if new:
            self._ids[list(new)] = list(new.values())
            self._weights[list(new)] = self._product.matrices[0].gather(list(new.values()))

    def choose(self, outputs: Outputs, sampler: Sampler, history: list[int]) -> DraftToken | None:
        """With the noise that the model's own choice will get. None if the logits are not finite."""
        logits = np.full(self._vocabulary, -np.inf, np.float32)  # the two may be padded differently
        if len(outputs["logits"]) or not self._product:
            logits[: self._rows] = known = outputs["logits"][0, : self._rows]
        else:
            rare = np.einsum("ij,j->i", self._weights[: len(self._slots)], outputs["hidden"][0])  # no BLAS threads
            rare = self._product.projections[0].epilogue.evaluate(PRIMITIVES, [rare])
            logits[: self._frequent], logits[self._ids[: len(rare)]] = outputs["frequent"][0], rare
            known = np.concatenate([outputs["frequent"][0], rare])
        if not np.isfinite(known).all():
            return None
        token = sampler.sample(logits, history)
        if token >= self._rows:  # the settings allow none of those that it knows
            return None
        probability = np.exp(min(logits[token] - log_normalizer(known), 0))
        return DraftToken(token, 0.1 + 0.9 * (min(int(_LEVELS * probability), _LEVELS - 1) + 0.5) / _LEVELS, 0.7)

    def close(self) -> None:
        self._product = None  # it keeps the model's file open
