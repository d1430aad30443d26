"""The codes and scales of some rows, while they are chosen a group of columns at a time."""

import numpy as np

from qcandle.calibration import rounding
from qcandle.jit import isa
from qcandle.quant import packing, quantizer
from qcandle.quant.formats import BlockFormat

LANES = 16  # of the widest vectors

Choice = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A group's codes, scales and minimums."""


class Rounded:
    """In every array the last axis is the rows, padded to whole vectors."""

    def __init__(self, values: np.ndarray, format: BlockFormat, importance: np.ndarray) -> None:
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
        self.scales, self.mins = np.empty((2, columns // format.group, rows), np.float32)
        self._kernel, self._trials = rounding.round_group(isa.current(), format), rounding.trials(format)
        self._scratch = np.empty((format.group, LANES), np.float32)

    def choose(self, group: int, wanted: np.ndarray, shares: np.ndarray) -> Choice:
        """Replaces `wanted` by the nearest values that the group can store. `shares` come from `rounding.shares`."""
        block, rows = group // self._per_block, wanted.shape[1]
        codes, (scales, mins) = np.empty(wanted.shape, np.uint8), np.empty((2, rows), np.float32)
        self._kernel(
            rows, values=wanted, shares=shares, d=self._d[block], m=self._m[block], trials=self._trials,
            trial_count=len(self._trials), scratch=self._scratch, scales=scales, mins=mins, codes=codes,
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
        return packing.pack(format, blocks).reshape(self.codes.shape[1], -1)[: self._count]
