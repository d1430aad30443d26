"""Convert, run and benchmark quantized GGUF language models."""

import importlib
from typing import TYPE_CHECKING, Any

from qcandle.base.errors import QcandleError
from qcandle.base.version import VERSION

if TYPE_CHECKING:
    from qcandle.api.evaluation import perplexity
    from qcandle.api.model import Model, load, load_tokenizer
    from qcandle.api.publishing import convert
    from qcandle.api.weights import quantize

__version__ = VERSION
__all__ = ["Model", "QcandleError", "convert", "load", "load_tokenizer", "perplexity", "quantize"]

_HOMES = {"Model": "model", "load": "model", "load_tokenizer": "model", "quantize": "weights"}
_HOMES |= {"convert": "publishing", "perplexity": "evaluation"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that each command loads only what it needs."""
    if name not in _HOMES:
        raise AttributeError(f"module 'qcandle' has no attribute {name!r}")
    return getattr(importlib.import_module(f"qcandle.api.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
