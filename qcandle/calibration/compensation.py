"""Quantizes rows so that the error in their products with real inputs is least, with error compensation.

The method is GPTQ's (Frantar et al., 2022), in the form of LDLQ (Chee et al., "QuIP", 2023).
With the inputs' covariance factored as `L @ L.T`, a row's error `e` costs `|e @ L|^2`. `L` is triangular, so going
from the last column to the first, each can cancel what the errors before it add to its own term.
"""

import numpy as np

from qcandle.calibration.coordinate_descent import PANEL, CoordinateDescent
from qcandle.calibration.rounded import Rounded, Shares
from qcandle.calibration.workers import runs
from qcandle.quant import codec
from qcandle.quant.formats import QuantizedFormat

STAGES = 32  # in which the rows of a head are rounded


def _panels(columns: int) -> list[tuple[int, int]]:
    return [(start, min(start + PANEL, columns)) for start in range(0, columns, PANEL)]


class Factor:
    """The Cholesky factor of a Hessian with damping `added` to its diagonal, for groups of `group` columns.

    Whole groups, and the columns within each, are ordered so that the strongest inputs are rounded first and have the
    most columns left to make up for them.
    """

    def __init__(self, covariance: np.ndarray, added: np.ndarray, group: int) -> None:
        power = (covariance.diagonal() + added).reshape(-1, group)
        self.groups = np.argsort(power.sum(1), kind="stable")
        self.order = (self.groups[:, None] * group + np.argsort(power[self.groups], kind="stable")).ravel()
        self.lower = lower = covariance.take(self.order, 0).take(self.order, 1)
        np.fill_diagonal(lower, power.ravel()[self.order])
        self._scale, self._inverses = np.float32(power.mean(dtype=float)), []
        lower /= self._scale
        for start, stop in _panels(len(lower)):  # numpy's own Cholesky would work in float64, on further copies
            panel = lower[start:, start:stop] - lower[start:, :start] @ lower[start:stop, :start].T
            corner = np.linalg.cholesky(panel[: stop - start])
            self._inverses.append(np.linalg.inv(corner))
            lower[start:stop, start:stop], lower[start:stop, stop:] = corner, 0
            lower[stop:, start:stop] = panel[stop - start :] @ self._inverses[-1].T
        corners = np.stack([lower[at : at + group, at : at + group] for at in range(0, len(lower), group)])
        self.spreads = np.linalg.inv(corners).transpose(0, 2, 1).copy()
        self.shares = Shares(corners, self.order.reshape(-1, group) % group)
        self.importance = np.square(lower.diagonal())[np.argsort(self.order)]

    def solve(self, rows: np.ndarray) -> np.ndarray:
        """rows @ inverse(covariance)"""
        x = rows.take(self.order, 1) / self._scale
        steps = list(zip(_panels(len(self.order)), self._inverses, strict=True))
        for (start, stop), inverse in steps:
            x[:, start:stop] = (x[:, start:stop] - x[:, :start] @ self.lower[start:stop, :start].T) @ inverse.T
        for (start, stop), inverse in reversed(steps):
            x[:, start:stop] = (x[:, start:stop] - x[:, stop:] @ self.lower[stop:, start:stop]) @ inverse
        return x.take(np.argsort(self.order), 1)


def compensate(
    values: np.ndarray, format: QuantizedFormat, factor: Factor, descent: CoordinateDescent | None = None
) -> np.ndarray:
    """Finite float32 [rows, columns] to uint8 [rows, row bytes]."""
    rounded, size = Rounded(values, format, factor.importance), format.group
    errors = rounded.values[factor.order]  # a column holds its values until it is rounded
    for start, stop in reversed(_panels(len(errors))):
        carried = factor.lower[stop:, start:stop].T @ errors[stop:]
        for at in reversed(range(start, stop, size)):
            end, place = at + size, at // size
            owed = carried[at - start : end - start] + factor.lower[end:stop, at:end].T @ errors[end:stop]
            wanted, group = errors[at:end] + factor.spreads[place] @ owed, factor.groups[place]
            choice = rounded.choose(group, wanted, factor.shares, place)
            rounded.codes[factor.order[at:end]], rounded.scales[group], rounded.mins[group] = choice
            errors[at:end] -= wanted
    if descent:
        descent.sweep(rounded, errors[np.argsort(factor.order)])
    return rounded.pack()


def compensate_heads(values: np.ndarray, format: QuantizedFormat, factor: Factor, costs: np.ndarray) -> np.ndarray:
    """Rows also make up for each other, within heads whose errors `e` cost `e @ costs[head] @ e`.

    The costliest rows of every head are rounded first, and the rest then move to cancel what they can of those errors.
    """
    heads, size, _ = costs.shape
    order = np.argsort(-costs.diagonal(axis1=1, axis2=2), kind="stable")
    lower = np.linalg.cholesky(np.linalg.inv([cost[np.ix_(own, own)] for cost, own in zip(costs, order, strict=True)]))
    places = order + size * np.arange(heads)[:, None]
    values, data = values[places], np.empty((heads * size, format.row_bytes(values.shape[1])), np.uint8)
    for stage in runs(size, -(-size // STAGES)):
        wanted = values[:, stage]
        data[places[:, stage].ravel()] = rounded = compensate(wanted.reshape(-1, wanted.shape[2]), format, factor)
        shares = (lower[:, stage.stop :, stage] @ np.linalg.inv(lower[:, stage, stage])).astype(np.float32)
        values[:, stage.stop :] += shares @ (codec.dequantize(format, rounded).reshape(wanted.shape) - wanted)
    return data
