"""What a caller can choose about one generation."""

import contextlib
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from qcandle.base.checks import checked_number
from qcandle.base.errors import SettingError
from qcandle.loaders.model_file import Metadata

# name: (kind, lowest, highest)
NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, math.inf),
    "temperature": (float, 0, 1000),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repeat_penalty": (float, 0.001, 1000),
    "repeat_last_n": (int, 0, math.inf),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "seed": (int, -math.inf, math.inf),
    "logprobs": (int, 0, 20),
}

_METADATA_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


@dataclass(frozen=True)
class SamplingSettings:
    """Change them with `updated`, which validates."""

    max_tokens: int | None = None  # None: until an end token, or until the context is full
    temperature: float = 0.8
    top_k: int = 40  # 0: no limit
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # how many alternatives to report beside each token's own
    json_schema: Mapping[str, Any] | None = None

    @staticmethod
    def recommended(metadata: Metadata) -> "SamplingSettings":
        """The defaults, with each usable value that the model's authors give in its place."""
        settings = SamplingSettings()
        for name, key in _METADATA_KEYS.items():
            value = metadata.get(f"general.sampling.{key}")
            if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
                value = round(float(value), 6)  # stored as float32
            with contextlib.suppress(SettingError):
                settings = settings.updated({name: value})
        return settings

    def updated(self, changes: Mapping[str, Any]) -> "SamplingSettings":
        """A value of None leaves its setting as it is."""
        return replace(self, **{name: _checked(name, value) for name, value in changes.items() if value is not None})


def _checked(name: str, value: Any) -> Any:
    if name == "logprobs" and isinstance(value, bool):
        return 0 if value else None
    if name in NUMBERS:
        return checked_number(name, value, *NUMBERS[name])
    if name == "stop":
        stops = [value] if isinstance(value, str) else value
        if not isinstance(stops, Sequence) or not all(isinstance(stop, str) and stop for stop in stops):
            raise SettingError(name, "must be a string or a list of strings, none of them empty.")
        return tuple(stops)
    if name not in ("logit_bias", "json_schema"):
        raise SettingError(name, f"is not a setting. These are: {', '.join(f.name for f in fields(SamplingSettings))}.")
    if not isinstance(value, Mapping):
        raise SettingError(name, f"must be a dictionary (a JSON object), not {value!r:.40}.")
    if name == "json_schema":
        return value
    return {
        checked_number(name, token, int, 0): checked_number(name, bias, float, -100, 100)
        for token, bias in value.items()
    }
