"""The one check of a number that a caller or a file supplies."""

import math
import numbers
from typing import Any

from qcandle.base.errors import SettingError

MOST_THREADS = 1024


def checked_number(
    name: str, value: Any, kind: type, lowest: float, highest: float = math.inf, *, optional: bool = False
) -> Any:
    """`value` as a `kind`, which is int or float. NumPy's numbers pass, and None does if it is `optional`."""
    if value is None and optional:
        return None
    valid = isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool)
    if not (valid and lowest <= value <= highest):
        limits = f" from {lowest} to {highest}" if highest < math.inf else f" of at least {lowest}"
        wanted = ("an integer" if kind is int else "a number") + (limits if lowest > -math.inf else "")
        raise SettingError(name, f"must be {wanted}, not {value!r:.40}.")
    return kind(value)


def checked_threads(threads: Any) -> int | None:
    return checked_number("threads", threads, int, 1, MOST_THREADS, optional=True)
