"""The codes and scales of some rows, while they are chosen a group of columns at a time."""

from functools import cached_property, partial

import numpy as np

from qcandle.calibration import grid_rounding, rounding
from qcandle.jit import isa
from qcandle.quant import packing, quantizer
from qcandle.quant.formats import GridFormat, QuantizedFormat

LANES = 16  # of the widest vectors

Choice = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A group's codes, scales and minimums."""


class Shares:
    """The tables with which the kernels pass errors on within each group.

    `lower` is [groups, group, group]: the Cholesky factors of the groups' costs, with their columns in `order`.
    """

    def __init__(self, lower: np.ndarray, order: np.ndarray | None = None) -> None:
        self._lower, self.order = lower, np.indices(lower.shape[:2])[1] if order is None else order
        self.scalar = rounding.shares(lower)

    @cached_property
    def grid(self) -> np.ndarray:
        """A vector's values must stay together, so here the columns are in their own order."""
        lower = np.take_along_axis(self._lower.astype(float), np.argsort(self.order)[..., None], 1)
        return grid_rounding.shares(lower @ lower.transpose(0, 2, 1))


class Rounded:
    """In every array the last axis is the rows, padded to whole vectors."""

    def __init__(self, values: np.ndarray, format: QuantizedFormat, importance: np.ndarray) -> None:
        """`values` are finite float32 [rows, columns]."""
        self._format, self._count, self._per_block = format, len(values), format.block // format.group
        values = np.pad(values, ((0, -len(values) % LANES), (0, 0)))
        rows, columns = values.shape
        self._d = self._m = np.zeros((columns // format.block, rows), np.float32)
        if format.scales:  # a block's own scales come first, and its groups then choose multiples of them
            first = quantizer.fit(values, format, importance)
            self._d = first.d.reshape(rows, -1).T.copy()
            self._m = self._m if first.m is None else first.m.reshape(rows, -1).T.copy()
        self.values = values.T
        self.codes = np.empty((columns, rows), np.uint8)
        self.scales, self.mins = np.zeros((2, columns // format.group, rows), np.float32)
        self._scratch = np.empty((grid_rounding.SCRATCH_VECTORS, LANES), np.float32)
        if isinstance(format, GridFormat):
            self._kernel = grid_rounding.round_group(isa.current(), format)
        else:
            self._kernel, self._trials = rounding.round_group(isa.current(), format), rounding.trials(format)

    def choose(self, group: int, wanted: np.ndarray, shares: Shares, place: int) -> Choice:
        """Replaces `wanted` by the nearest values that the group can store. Its shares are at `place`."""
        block, rows = group // self._per_block, wanted.shape[1]
        codes, (scales, mins) = np.empty(wanted.shape, np.uint8), np.zeros((2, rows), np.float32)
        run = partial(self._kernel, rows, d=self._d[block], scratch=self._scratch, scales=scales)
        if isinstance(self._format, GridFormat):
            order = shares.order[place]
            run(values=(values := wanted[np.argsort(order)]), shares=shares.grid[place], codes=codes)
            wanted[:], codes = values[order], codes[order]
        else:
            trials = self._trials
            run(
                values=wanted, shares=shares.scalar[place], m=self._m[block], trials=trials, trial_count=len(trials),
                mins=mins, codes=codes,
            )  # fmt: skip
        return codes, scales, mins

    def pack(self) -> np.ndarray:
        """uint8 [rows, row bytes]"""
        format, codes = self._format, self.codes.T.reshape(-1, self._format.block)
        if format.scales:
            integers = (field.T.reshape(-1, self._per_block).astype(np.int16) for field in (self.scales, self.mins))
            blocks = packing.Blocks(self._d.T.ravel(), codes, self._m.T.ravel(), *integers)
        else:
            blocks = packing.Blocks(self.scales.T.ravel(), codes, self.mins.T.ravel())
        return quantizer.pack(format, blocks).reshape(self.codes.shape[1], -1)[: self._count]
