"""One sweep of block coordinate descent: rounds each group again, once all the others are known.

With compensation a group only answers for the errors that came before it. Here it sees those on both sides, and its
new scale and codes are kept where they lower the row's error. A second sweep would gain a third as much.
"""

import numpy as np

from qcandle.calibration.rounded import Rounded, Shares
from qcandle.calibration.workers import runs

PANEL = 256  # columns per matrix product


class CoordinateDescent:
    def __init__(self, covariance: np.ndarray, added: np.ndarray, group: int) -> None:
        """Errors cost `e @ (covariance + diag(added)) @ e`."""
        self._covariance, self._added, self._size = covariance, added.astype(np.float32)[:, None], group
        corners = np.stack([covariance[own, own] + np.diag(added[own]) for own in runs(len(added), group)], dtype=float)
        self._inverses = np.linalg.inv(corners).astype(np.float32)
        self._corners = (corners / corners.max((1, 2), keepdims=True)).astype(np.float32)
        self._shares = Shares(np.linalg.cholesky(self._corners))

    def sweep(self, rounded: Rounded, errors: np.ndarray) -> None:
        """`errors` are the values less what `rounded` stores for them, and are kept so."""
        values = np.ascontiguousarray(rounded.values)
        for panel in reversed(runs(len(errors), PANEL)):
            slopes = self._covariance[panel] @ errors + self._added[panel] * errors[panel]
            moves = -errors[panel]
            for part in runs(len(moves), self._size):
                own = slice(panel.start + part.start, panel.start + part.stop)
                slope = slopes[part] + self._covariance[own, panel.start : own.start] @ moves[: part.start]
                self._improve(rounded, own, values[own], errors[own], slope)
                moves[part] += errors[own]

    def _improve(self, rounded: Rounded, own: slice, values: np.ndarray, errors: np.ndarray, slope: np.ndarray) -> None:
        group = own.start // self._size
        step = self._inverses[group] @ slope  # to the values that would be best if any could be stored
        best = values - errors + step
        stored = best.copy()
        choice = rounded.choose(group, stored, self._shares, group)
        new, old = (np.einsum("ij,ij->j", miss, self._corners[group] @ miss) for miss in (best - stored, step))
        kept = rounded.codes[own], rounded.scales[group], rounded.mins[group], errors
        for target, source in zip(kept, (*choice, values - stored), strict=True):
            np.copyto(target, source, where=new < old)
