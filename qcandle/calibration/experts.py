"""The tokens that an expert is calibrated on.

Routers are uneven, so some experts get too few tokens to estimate a covariance, and some none. Those borrow the tokens
that came nearest to choosing them, which resemble what other text would send.
"""

import numpy as np

BORROWED = 0.5  # the weight of such a token, as a share of the mean routing weight


def tokens(
    expert: int, chosen: np.ndarray, weights: np.ndarray, scores: np.ndarray, least: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Their rows, `least` or more if possible; their weights [rows, 1]; and how many of the first are routed.

    An error in an expert's output reaches the model's times its routing weight.
    """
    rows, ranks = np.nonzero(chosen == expert)
    shares, routed = weights[rows, ranks], len(rows)
    if missing := max(min(least, len(chosen)) - routed, 0):
        lead = scores.max(1) - scores[:, expert]
        lead[rows] = np.inf
        rows = np.append(rows, np.argsort(lead, kind="stable")[:missing])
        shares = np.append(shares, np.full(missing, BORROWED * weights.mean(), np.float32))
    return rows, shares[:, None], routed
