"""The covariance of a matrix's inputs, which is the Hessian of its output's squared error, and its damping."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qcandle.calibration.compensation import Factor
from qcandle.calibration.coordinate_descent import CoordinateDescent
from qcandle.calibration.workers import Workers


class HessianDamping(NamedTuple):
    """What is added to each entry of the diagonal: shares of its own value, and of the median one.

    Correlations that hold in one text fail in another, and more so the fewer tokens there are for each column.
    Damping shrinks them all, and leaves the Hessian positive definite whatever the inputs are.
    """

    own: tuple[float, float]  # a constant, and a multiple of columns / tokens
    median: tuple[float, float]


# Chosen on SmolLM2-135M and 1.7B, with the tuning texts of bench/quality_texts.py. Little of an earlier layer's error
# can be predicted, so a fit with less damping adds more error than it removes.
ROUNDING = HessianDamping(own=(0.02, 1), median=(0.05, 3))
FITTING = HessianDamping(own=(0.02, 0), median=(0.05, 64))
ENOUGH = 8192  # more tokens make a covariance more exact, but no more like another text's, so the damping stays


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

    def added(self, damping: HessianDamping) -> np.ndarray:
        power, scarcity = self.matrix.diagonal(), len(self.matrix) / min(max(self.tokens, 1), ENOUGH)
        own, median = (constant + multiple * scarcity for constant, multiple in damping)
        return own * power + median * max(float(np.median(power)), 1e-9 * float(power.mean(dtype=float)), 1e-30)

    def factor(self, group: int, damping: HessianDamping = ROUNDING) -> Factor:
        return Factor(self.matrix, self.added(damping), group)

    def descent(self, group: int) -> CoordinateDescent:
        return CoordinateDescent(self.matrix, self.added(ROUNDING), group)
