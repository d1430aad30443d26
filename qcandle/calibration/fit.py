"""Refits a matrix so that, fed the quantized model's inputs, it gives what the original gives on its own.

It thus undoes some of the errors before it. The fit is ridge regression towards its own weights.
"""

from collections.abc import Callable

import numpy as np

from qcandle.calibration.covariance import FITTING, Covariance
from qcandle.calibration.workers import Workers


class Fit:
    def __init__(self, x: np.ndarray, goal: Callable[[np.ndarray, slice], np.ndarray], workers: Workers) -> None:
        """`goal` goes from some rows, and their place, to `outputs.T @ x` for the outputs that they should give."""
        self.covariance, self._goal = Covariance.of(x, workers), goal
        self._factor = workers.start(self.covariance.factor, 1, FITTING)

    @staticmethod
    def to_inputs(x: np.ndarray, original: np.ndarray, workers: Workers) -> "Fit":
        cross = workers.cross(original, x)
        return Fit(x, lambda values, rows: values @ cross, workers)

    @staticmethod
    def to_outputs(x: np.ndarray, outputs: np.ndarray, workers: Workers) -> "Fit":
        cross = workers.cross(outputs, x)
        return Fit(x, lambda values, rows: cross[rows], workers)

    def move(self, values: np.ndarray, rows: slice) -> np.ndarray:
        return self._factor.result().solve(self._goal(values, rows) + values * self.covariance.added(FITTING))
