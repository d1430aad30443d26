"""Perplexity, and divergence from a reference model, by llama.cpp's convention.

The text is cut into chunks that each run from an empty context, and the second half of each chunk is scored.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence

_ROWS = 16  # at a time, to stay in the processor's cache
_EDGES = np.geomspace(1e-9, 1e3, 1 << 14)  # of the histogram of divergences: each is 0.17% above the last


def scored_logits(engine: Engine, chunk: list[int]) -> np.ndarray:
    """The logits that predict the end of `chunk`, a row for each token that is scored."""
    return engine.step([Feed(Sequence(), chunk[:-1], len(chunk) - 1 - len(chunk) // 2)])[0]


@dataclass
class Mean:
    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, values: np.ndarray) -> None:
        self.count += len(values)
        self.total += float(values.sum(dtype=float))
        self.squares += float(np.square(values, dtype=float).sum())

    def __add__(self, other: "Mean") -> "Mean":
        return Mean(self.count + other.count, self.total + other.total, self.squares + other.squares)

    @property
    def value(self) -> float:
        return self.total / self.count

    @property
    def error(self) -> float:
        """The standard error, as if tokens were independent."""
        return math.sqrt(max(self.squares / self.count - self.value**2, 0) / max(self.count - 1, 1))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


@dataclass
class Tally:
    """Its size does not depend on how much has been added."""

    chunks: int = 0
    loss: Mean = field(default_factory=Mean)
    reference_loss: Mean = field(default_factory=Mean)
    divergence: Mean = field(default_factory=Mean)
    agreement: Mean = field(default_factory=Mean)
    histogram: np.ndarray = field(default_factory=lambda: np.zeros(len(_EDGES), np.int64))

    def add(self, chunk: list[int], logits: np.ndarray, reference: np.ndarray | None = None) -> None:
        """Takes the `scored_logits` of a model and of its reference. Padding that only one has is left out."""
        self.chunks += 1
        targets = np.array(chunk[-len(logits) :])[:, None]
        width = logits.shape[1] if reference is None else min(logits.shape[1], reference.shape[1])
        for rows in (slice(start, start + _ROWS) for start in range(0, len(logits), _ROWS)):
            q = _log_softmax(logits[rows, :width])
            self.loss.add(-np.take_along_axis(q, targets[rows], 1))
            if reference is not None:
                p = _log_softmax(reference[rows, :width])
                self.reference_loss.add(-np.take_along_axis(p, targets[rows], 1))
                self.agreement.add(p.argmax(1) == q.argmax(1))
                divergences = np.maximum((np.exp(p) * (p - q)).sum(1), 0)
                self.divergence.add(divergences)
                np.add.at(self.histogram, _EDGES[1:].searchsorted(divergences), 1)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def result(self) -> dict[str, float]:
        result: dict[str, float] = {"chunks": self.chunks, "tokens": self.loss.count}
        for name, loss in (("perplexity", self.loss), ("reference_perplexity", self.reference_loss)):
            if loss.count:
                perplexity = math.exp(min(loss.value, 700))
                result |= {name: perplexity, f"{name}_error": perplexity * loss.error}
        if self.divergence.count:
            bin = self.histogram.cumsum().searchsorted(0.99 * self.divergence.count)
            result |= {
                "kl_divergence": self.divergence.value,
                "kl_divergence_error": self.divergence.error,
                "kl_divergence_p99": float(_EDGES[bin]) if bin else 0.0,
                "top_token_agreement": self.agreement.value,
            }
        return result
