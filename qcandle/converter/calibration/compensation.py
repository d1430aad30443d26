"""Quantizes rows so that the error in their products with real inputs is least, as in GPTQ and LDLQ.

With the inputs' covariance factored as `L @ L.T`, a row's error `e` costs `|e @ L|^2`. `L` is triangular, so going
from the last column to the first, each can cancel what the errors before it add to its own term.
"""

import numpy as np

from qcandle.converter.calibration import rounding
from qcandle.converter.calibration.workers import runs
from qcandle.jit import isa
from qcandle.quant import codec, quantizer
from qcandle.quant.formats import BlockFormat

PANEL = 256  # columns per matrix product
LANES = 16  # of the widest vectors
STAGES = 32  # in which the rows of a head are rounded


def _panels(columns: int) -> list[tuple[int, int]]:
    return [(start, min(start + PANEL, columns)) for start in range(0, columns, PANEL)]


class Factor:
    """A covariance with something `added` to its diagonal, factored for groups of `group` columns.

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
        pivots = corners.diagonal(axis1=1, axis2=2)
        self.shares = np.ascontiguousarray(corners.transpose(0, 2, 1) / pivots[:, :, None])
        self.shares[:, range(group), range(group)] = np.square(pivots)
        self.importance = np.square(pivots).ravel()[np.argsort(self.order)]

    def solve(self, rows: np.ndarray) -> np.ndarray:
        """rows @ inverse(covariance)"""
        x = rows.take(self.order, 1) / self._scale
        steps = list(zip(_panels(len(self.order)), self._inverses, strict=True))
        for (start, stop), inverse in steps:
            x[:, start:stop] = (x[:, start:stop] - x[:, :start] @ self.lower[start:stop, :start].T) @ inverse.T
        for (start, stop), inverse in reversed(steps):
            x[:, start:stop] = (x[:, start:stop] - x[:, stop:] @ self.lower[stop:, start:stop]) @ inverse
        return x.take(np.argsort(self.order), 1)


def compensate(values: np.ndarray, format: BlockFormat, factor: Factor) -> np.ndarray:
    """Finite float32 [rows, columns] to uint8 [rows, row bytes]."""
    count, columns, size = *values.shape, format.group
    values = np.pad(values, ((0, -count % LANES), (0, 0)))
    rows, per_block = len(values), format.block // size
    d = m = np.zeros((columns // format.block, rows), np.float32)
    if format.scales:  # a block's own scales come first, and its groups then choose multiples of them
        first = quantizer.fit(values, format, factor.importance)
        d = first.d.reshape(rows, -1).T.copy()
        m = m if first.m is None else first.m.reshape(rows, -1).T.copy()

    errors = values.T[factor.order]  # a column holds its values until it is rounded
    scales, mins = np.empty((2, columns // size, rows), np.float32)
    codes, scratch = np.empty((columns, rows), np.uint8), np.empty((size, LANES), np.float32)
    kernel, trials = rounding.round_group(isa.current(), format), rounding.trials(format)
    for start, stop in reversed(_panels(columns)):
        carried = factor.lower[stop:, start:stop].T @ errors[stop:]
        for at in reversed(range(start, stop, size)):
            end, place = at + size, at // size
            owed = carried[at - start : end - start] + factor.lower[end:stop, at:end].T @ errors[end:stop]
            wanted, group = errors[at:end] + factor.spreads[place] @ owed, factor.groups[place]
            kernel(
                rows, values=wanted, factor=factor.shares[place], d=d[group // per_block], m=m[group // per_block],
                trials=trials, trial_count=len(trials), scratch=scratch,
                scales=scales[group], mins=mins[group], codes=codes[at:end],
            )  # fmt: skip
            errors[at:end] -= wanted

    codes = codes[np.argsort(factor.order)].T.reshape(-1, format.block)
    if format.scales:
        integers = (field.T.reshape(-1, per_block).astype(np.int16) for field in (scales, mins))
        blocks = codec.Blocks(d.T.ravel(), codes, m.T.ravel(), *integers)
    else:
        blocks = codec.Blocks(scales.T.ravel(), codes, mins.T.ravel())
    return codec.pack(format, blocks).reshape(rows, -1)[:count]


def compensate_heads(values: np.ndarray, format: BlockFormat, factor: Factor, costs: np.ndarray) -> np.ndarray:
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
