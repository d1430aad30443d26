"""Reads the `tokenizer.*` keys of a GGUF file, and checks their types."""

from typing import Any

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.loaders.model_file import Metadata

GGML = "tokenizer.ggml."
OURS = "tokenizer.qcandle."  # what GGUF has no key for
EMBEDDED = "tokenizer.huggingface.json"


def damaged(problem: str) -> QcandleError:
    return QcandleError(
        f"The tokenizer is damaged: {problem}. "
        "Convert the model again, or pass --tokenizer with its tokenizer.json or tokenizer.model."
    )


class KeyReader:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata

    def __contains__(self, key: str) -> bool:
        return key in self._metadata

    def get(self, key: str, expected: type | tuple[type, ...], default: Any) -> Any:
        if key in self._metadata and not isinstance(self._metadata[key], expected):
            raise damaged(f"{key} has the wrong type ({type(self._metadata[key]).__name__})")
        return self._metadata.get(key, default)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.get(key, (int, np.bool_, np.integer), default))

    def strings(self, key: str) -> list[str]:
        values = list(self.get(key, (list, np.ndarray), []))
        try:
            "".join(values)
        except TypeError:
            raise damaged(f"{key} is not a list of strings") from None
        return values

    def numbers(self, key: str) -> np.ndarray:
        values = self.get(key, (list, np.ndarray), [])
        if isinstance(values, list) and all(isinstance(value, int | float | np.number) for value in values):
            values = np.array(values)
        if isinstance(values, list) or values.ndim != 1 or values.dtype.kind not in "iuf" or np.isnan(values).any():
            raise damaged(f"{key} is not a list of numbers")
        return values
