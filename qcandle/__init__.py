"""Convert, run and benchmark quantized GGUF language models."""

import importlib
from typing import TYPE_CHECKING, Any

from qcandle.errors import QcandleError

if TYPE_CHECKING:
    from qcandle.converter import convert
    from qcandle.model import Model, load, load_tokenizer
    from qcandle.weights import quantize

__version__ = "0.1.0"
__all__ = ["Model", "QcandleError", "convert", "load", "load_tokenizer", "quantize"]

_HOMES = {"Model": "model", "load": "model", "load_tokenizer": "model", "convert": "converter", "quantize": "weights"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that each command loads only what it needs."""
    if name not in _HOMES:
        raise AttributeError(f"module 'qcandle' has no attribute {name!r}")
    return getattr(importlib.import_module(f"qcandle.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
