"""Checked reads of a config or of GGUF metadata. Native kernels check nothing, so every value passes through here."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qcandle.base.errors import QcandleError

LARGEST = 2**31 - 1

MOST = 4096
"""Layers, experts, or values in a head. Lists of this length are made before any tensor confirms it."""


@dataclass(frozen=True)
class ConfigReader:
    """A key that is absent or null takes its `default`, and is an error if it has none."""

    source: str  # the file, for messages
    values: Mapping[str, Any]
    prefix: str = ""  # what precedes these keys in the file

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, problem: str) -> QcandleError:
        return QcandleError(f"{self.source}: {problem}. Download or convert the model again.")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ConfigReader":
        """Defaults for absent keys only: a null switches a feature off."""
        return replace(self, values={**defaults, **self.values})

    def section(self, key: str) -> "ConfigReader":
        values = self._get(key, {})
        if not isinstance(values, dict):
            raise self._wrong(key, "an object")
        return ConfigReader(self.source, values, f"{self.prefix}{key}.")

    def integer(self, key: str, default: int | None = None, low: int = 1, high: int = LARGEST) -> int:
        value = self._get(key, default)
        if not (_is_number(value) and low <= value <= high and value == int(value)):
            raise self._wrong(key, f"a whole number from {low} to {high}", value)
        return int(value)

    def number(self, key: str, default: float | None = None, low: float = 1e-6, high: float = 1e15) -> float:
        value = self._get(key, default)
        if not (_is_number(value) and low <= value <= high):
            raise self._wrong(key, f"a number from {low:g} to {high:g}", value)
        return float(value)

    def positive(self, key: str) -> float:
        """A positive number, or 0 for none."""
        return self.number(key, 0, low=0) and self.number(key)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (False, True):
            raise self._wrong(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self._wrong(key, "text")
        return value

    def numbers(self, key: str, count: int, low: float = 1e-6) -> list[float]:
        items = self._list(key, count)
        return [items.number(index, low=low) for index in items.values]

    def integers(self, key: str, count: int | None, low: int = 0, high: int = LARGEST) -> list[int]:
        items = self._list(key, count)
        return [items.integer(index, None, low, high) for index in items.values]

    def layer_integers(self, key: str, layers: int, high: int = LARGEST) -> list[int]:
        """GGUF gives one for all layers, or one for each, where 0 marks a layer that lacks what is counted."""
        if isinstance(self.values.get(key), list | np.ndarray):
            return self.integers(key, layers, high=high)
        return [self.integer(key, high=high)] * layers

    def layer_flags(self, key: str, layers: int) -> list[bool]:
        """GGUF gives a flag for each layer, or a period."""
        if isinstance(self.values.get(key), list | np.ndarray):
            return [bool(flag) for flag in self.choices(key, layers, [True, False])]
        return periodic(self.integer(key, 0, low=0), layers)

    def choices(self, key: str, count: int, supported: Collection[Any]) -> list[Any]:
        items = self._list(key, count)
        return [items.choice(index, supported) for index in items.values]

    def choice(self, key: str, supported: Collection[Any]) -> Any:
        """One of the `supported` values, of which the first is the default."""
        options = list(supported)
        value = self._get(key, options[0])
        if value not in options:
            raise QcandleError(
                f"{self.source}: {self.prefix}{key} is {reprlib.repr(value)}, which is not supported. "
                f"Use a model in which it is {' or '.join(map(repr, options))}."
            )
        return value

    def _get(self, key: str, default: Any) -> Any:
        value = self.values[key] if key in self else default
        if value is None:
            raise self.error(f"the setting {self.prefix}{key} is missing")
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else value

    def _list(self, key: str, count: int | None) -> "ConfigReader":
        values = self._get(key, None)
        if not isinstance(values, list) or count not in (None, len(values)):
            raise self._wrong(key, "a list" if count is None else f"a list of {count} values")
        return ConfigReader(self.source, {f"[{index}]": value for index, value in enumerate(values)}, self.prefix + key)

    def _wrong(self, key: str, expected: str, default: Any = None) -> QcandleError:
        return self.error(f"{self.prefix}{key} should be {expected}, but is {reprlib.repr(self._get(key, default))}")


def periodic(period: int, layers: int) -> list[bool]:
    """True for all but every `period`th layer; a period of 0 excepts none."""
    return [not period or (layer + 1) % period > 0 for layer in range(layers)]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
