"""The covariance of a matrix's inputs, made safe to use on other text."""

from typing import NamedTuple

import numpy as np

from qcandle.converter.calibration.workers import Workers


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


class Covariance:
    """`matrix * scale` is `x.T @ x`, with the caution for rounding on its diagonal, whose mean was one before that."""

    def __init__(self, x: np.ndarray, workers: Workers) -> None:
        self.matrix = workers.gram(x)
        self.scale = float(self.matrix.diagonal().mean(dtype=float)) or 1.0
        self.matrix /= self.scale
        self.power, self._scarcity = self.matrix.diagonal().copy(), x.shape[1] / max(len(x), 1)
        np.fill_diagonal(self.matrix, self.power + self.added(ROUNDING))

    def added(self, caution: Caution) -> np.ndarray:
        own, median = (constant + multiple * self._scarcity for constant, multiple in caution)
        return own * self.power + median * max(float(np.median(self.power)), 1e-9)
