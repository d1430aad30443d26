"""The covariance of a matrix's inputs, made safe to use on other text."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qcandle.calibration.compensation import Factor
from qcandle.calibration.polish import Polisher
from qcandle.calibration.workers import Workers


class Caution(NamedTuple):
    """What is added to each input's power: shares of its own, and of the median input's.

    Correlations that hold in one text fail in another, and more so the fewer tokens there are for each column. The
    addition weakens them all, and leaves the covariance positive definite whatever the inputs are.
    """

    own: tuple[float, float]  # a constant, and a multiple of columns / tokens
    median: tuple[float, float]


# Chosen on SmolLM2-135M and 1.7B, with the tuning texts of bench/quality_texts.py. Little of an earlier layer's error
# can be predicted, so a fit with less caution adds more error than it removes.
ROUNDING = Caution(own=(0.02, 1), median=(0.05, 3))
FITTING = Caution(own=(0.02, 0), median=(0.05, 64))
ENOUGH = 8192  # more tokens make a covariance more exact, but no more like another text's, so the caution stays


@dataclass(frozen=True)
class Covariance:
    matrix: np.ndarray  # x.T @ x
    tokens: int

    @staticmethod
    def of(x: np.ndarray, workers: Workers) -> "Covariance":
        return Covariance(workers.gram(x), len(x))

    def extended(self, x: np.ndarray, workers: Workers) -> "Covariance":
        """With the inputs of more tokens."""
        if not len(x):
            return self
        matrix = workers.gram(x)
        matrix += self.matrix
        return Covariance(matrix, self.tokens + len(x))

    def added(self, caution: Caution) -> np.ndarray:
        power, scarcity = self.matrix.diagonal(), len(self.matrix) / min(max(self.tokens, 1), ENOUGH)
        own, median = (constant + multiple * scarcity for constant, multiple in caution)
        return own * power + median * max(float(np.median(power)), 1e-9 * float(power.mean(dtype=float)), 1e-30)

    def factor(self, group: int, caution: Caution = ROUNDING) -> Factor:
        return Factor(self.matrix, self.added(caution), group)

    def polisher(self, group: int) -> Polisher:
        return Polisher(self.matrix, self.added(ROUNDING), group)
