"""Durations and sizes as people write them."""

import math
import re

from qcandle.base.errors import SettingError

_NUMBER = r"(\d{1,18}(?:\.\d*)?|\.\d+)"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = f"{_NUMBER}({'|'.join(_SECONDS)})"
_FOR_EVER = 1e9  # seconds


def seconds(name: str, given: float | str) -> float:
    """A number of seconds, or Go's form such as 1h30m. One that is negative never ends."""
    text = str(given).strip()
    if not isinstance(given, str) or re.fullmatch(f"[-+]?{_NUMBER}", text):
        value = given if not isinstance(given, str) else float(text)
    elif len(text) < 100 and re.fullmatch(f"[-+]?({_PART})+", text):
        value = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))
        value *= -1 if text.startswith("-") else 1
    else:
        raise SettingError(
            name, f"must be seconds, a duration such as 10m or 1h30m, or -1 for ever, not {given!r:.40}."
        )
    return value if 0 <= value < _FOR_EVER else math.inf


def byte_count(name: str, given: str) -> int:
    """Such as 8G, 8GB or 8GiB. Only the last is binary."""
    found = re.fullmatch(f"{_NUMBER} ?([kmgt])(i?)b?", given.strip().lower())
    if not (found and float(found[1])):
        raise SettingError(name, f"must be a size such as 8GB or 500MiB, not {given!r:.40}.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1))
