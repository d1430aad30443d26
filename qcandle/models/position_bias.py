"""Tables for `ops.Attention.bias`: float32 [heads, 2 * reach + 1], by the key's position less the query's."""

import numpy as np


def bucketed(weights: np.ndarray, max_distance: int = 128, bidirectional: bool = True) -> np.ndarray:
    """T5's relative position bias (Raffel et al., 2020), from `weights` [buckets, heads].

    If it is `bidirectional`, half of the buckets are for later keys. On each side, half are for one distance each, and
    the rest for ranges that widen logarithmically up to `max_distance`.
    """
    offsets, side = np.arange(-max_distance, max_distance + 1), len(weights) // (1 + bidirectional)
    distances, exact = np.abs(offsets), side // 2
    widening = np.log2(distances.clip(exact) / exact) / np.log2(max_distance / exact) * (side - exact)
    buckets = np.where(distances < exact, distances, np.minimum(exact + widening.astype(int), side - 1))
    return np.ascontiguousarray(weights[buckets + side * bidirectional * (offsets > 0)].T)


def symmetric_window(heads: int, radius: int) -> np.ndarray:
    """Hides the keys that are more than `radius` away, on either side."""
    return np.pad(np.zeros((heads, 2 * radius + 1), np.float32), ((0, 0), (1, 1)), constant_values=-np.inf)
