"""Tunes a gain for each row of rounded matrices, with their codes fixed, against what the original gives.

Coarse rounding shrinks a row's products, and the errors of earlier layers shrink them further. A linear fit leaves
that, as it is best for the squared error of the products. But an activation function then loses its peaks, and the
residual loses the same share in every layer. So here the error is measured after those, and one Gauss-Newton step
lowers it. A gate's row and the up matrix's are tuned together.
"""

from collections.abc import Sequence

import numpy as np

from qcandle.calibration.stream import Stream
from qcandle.calibration.workers import runs
from qcandle.program.ops import Projection
from qcandle.quant.tensor import Tensor

MOST_BITS = 4.2  # per weight. A finer mix shrinks too little to be worth the time
LIMITS = 0.7, 1.4
STEP = 0.1  # of the finite differences, which is about as much as a gain changes
RIDGE = 0.005, 0.001  # shares of a row's own curvature, and of the median row's
_TOKENS = 2048  # at a time


def tune(
    projection: Projection, weights: Sequence[Tensor], x: np.ndarray, expected: np.ndarray, stream: Stream
) -> np.ndarray:
    """[layers, rows], for `weights` in the place of the projection's. `expected` is for the first of the tokens."""
    sizes = np.sqrt(np.einsum("ij,ij->i", expected, expected))[:, None] + 1e-30
    emphasis = np.minimum(1, np.median(sizes) / sizes)  # a few tokens can be thousands of times the rest
    count = len(weights)
    sums = np.zeros((expected.shape[1], count, count + 1))  # of each slope times the slopes, and times the miss
    for part in runs(len(expected), _TOKENS):
        products = [stream.product(weight, x[part]) for weight in weights]
        actual = stream.epilogue(projection, products, part)
        larger = ([y * (1 + STEP) if y is moved else y for y in products] for moved in products)
        changes = [*(stream.epilogue(projection, each, part) for each in larger), expected[part].copy()]
        for change in changes:
            change -= actual
            change *= emphasis[part]
        for a, b in np.ndindex(sums.shape[1:]):
            sums[:, a, b] += np.einsum("ij,ij->j", changes[a], changes[b])
    sums = np.nan_to_num(sums, posinf=0, neginf=0)
    curvature = sums.diagonal(axis1=1, axis2=2).mean(1)
    ridge = RIDGE[0] * curvature + RIDGE[1] * np.median(curvature) + 1e-30
    steps = np.linalg.solve(sums[..., :-1] + ridge[:, None, None] * np.eye(count), sums[..., -1:])
    return (1 + STEP * steps[..., 0].T).clip(*LIMITS)
