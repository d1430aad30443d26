"""Refits a matrix so that, fed the quantized model's inputs, it gives what the original gives on its own.

It thus undoes some of the errors before it. The fit is ridge regression towards its own weights. What is regressed is
the difference between the two models, which is small, so the products' rounding is smaller still.
"""

from collections.abc import Callable

import numpy as np

from qcandle.calibration import products
from qcandle.calibration.covariance import FITTING, Covariance
from qcandle.calibration.workers import Workers

Move = Callable[[np.ndarray, slice], np.ndarray]
"""From some rows, and their place, to the fitted ones."""


class Fit:
    def __init__(self, x: np.ndarray, workers: Workers) -> None:
        self.covariance, self._x, self._workers = Covariance.of(x, workers), x, workers
        self._factor = workers.start(self.covariance.factor, 1, FITTING)

    def to_inputs(self, original: np.ndarray, rows: int) -> Move:
        """For any matrices that read the `original` inputs, with so many `rows` in all."""
        cross, factor = products.cross(original - self._x, self._x, self._workers), self._factor
        if rows <= len(cross):
            return lambda values, place: values + factor.result().solve(values @ cross)
        change = self._workers.rows(lambda part: factor.result().solve(cross[part]), cross.shape)
        return lambda values, place: values + values @ change

    def to_outputs(self, misses: np.ndarray) -> Move:
        """For one matrix, whose outputs fall short by `misses`."""
        cross, factor = products.cross(misses, self._x, self._workers), self._factor
        return lambda values, place: values + factor.result().solve(cross[place])
