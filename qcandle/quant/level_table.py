"""Rounds to the nearest of up to 16 unevenly spaced levels, as in IQ4_NL and MXFP4, without comparing with each.

The range is cut into 16 equal bins, none of which holds two of the midpoints between levels. A value's bin thus leaves
two candidates, and one comparison decides between them.
"""

import functools
from typing import NamedTuple

import numpy as np

from qcandle.jit.isa import Machine
from qcandle.jit.vector import Value

BINS = 16


class Bins(NamedTuple):
    """A value `x` is in bin `round(x * slope + shift)`. The first and the last bin have no outer end."""

    slope: float
    shift: float
    below: tuple[int, ...]  # the lowest level that is nearest to anything in each bin
    above: tuple[int, ...]  # and the highest


@functools.cache
def bins(table: tuple[int, ...]) -> Bins:
    """Of those that do, the bins whose edges are farthest from every midpoint, so that float rounding cannot matter."""
    levels = np.unique(table)
    midpoints = (levels[1:] + levels[:-1]) / 2
    slopes = np.linspace(0.5, 2, 151) * BINS / np.ptp(midpoints)
    slope, shift = (each.reshape(-1, 1) for each in np.meshgrid(slopes, np.linspace(6.5, 8.5, 41)))
    exact = (midpoints * slope + shift).clip(0, BINS - 1)
    places = exact.round()
    margins = (0.5 - abs(exact - places).max(1)) * (np.diff(places) > 0).all(1)
    best = margins.argmax()
    assert margins[best] > 0.01, f"no bins separate the midpoints of {table}"
    below, above = (tuple(levels[places[best].searchsorted(range(BINS), side)].tolist()) for side in ("left", "right"))
    return Bins(slope[best].item(), shift[best].item(), below, above)


def nearest(k: Machine, table: tuple[int, ...], x: Value, as_code: bool) -> Value:
    """The level, or its place in `table`, as a float. A tie goes to the lower level, and NaN to the lowest."""
    slope, shift, below, above = bins(table)
    place = k.round_to_int(k.fma(x, slope, shift).max(0.0).min(BINS - 1.0))
    low, high = k.lookup_float(below, place), k.lookup_float(above, place)
    is_high = x + x > low + high
    if as_code:
        low, high = (k.lookup_float(tuple(map(table.index, side)), place) for side in (below, above))
    return is_high.where(high, low)
