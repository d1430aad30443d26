"""The covariance of a matrix's inputs, which is the Hessian of its output's squared error, and its damping."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qcandle.calibration import products
from qcandle.calibration.compensation import Factor
from qcandle.calibration.coordinate_descent import CoordinateDescent
from qcandle.calibration.workers import Workers, runs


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
_TOKENS = 2048  # that are weighted at a time


@dataclass(frozen=True)
class Covariance:
    matrix: np.ndarray  # x.T @ x
    tokens: int

    @staticmethod
    def of(x: np.ndarray, workers: Workers) -> "Covariance":
        return Covariance(np.zeros((x.shape[1],) * 2, np.float32), len(x))._with([x], workers)

    def extended(self, x: np.ndarray, workers: Workers, weights: np.ndarray | None = None) -> "Covariance":
        """With the inputs of more tokens, times any `weights` [tokens, 1]."""
        if not len(x):
            return self
        parts = (x[part] if weights is None else x[part] * weights[part] for part in runs(len(x), _TOKENS))
        return Covariance(self.matrix.copy(), self.tokens + len(x))._with(parts, workers)

    def _with(self, parts: Iterable[np.ndarray], workers: Workers) -> "Covariance":
        products.add_gram(self.matrix, parts, workers)
        return self

    def added(self, damping: HessianDamping) -> np.ndarray:
        power, scarcity = self.matrix.diagonal(), len(self.matrix) / min(max(self.tokens, 1), ENOUGH)
        own, median = (constant + multiple * scarcity for constant, multiple in damping)
        return own * power + median * max(float(np.median(power)), 1e-9 * float(power.mean(dtype=float)), 1e-30)

    def factor(self, group: int, damping: HessianDamping = ROUNDING) -> Factor:
        return Factor(self.matrix, self.added(damping), group)

    def descent(self, group: int) -> CoordinateDescent:
        return CoordinateDescent(self.matrix, self.added(ROUNDING), group)
