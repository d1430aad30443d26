"""What every loader yields."""

from dataclasses import dataclass
from typing import Any

from qcandle.quant.tensor import Tensor

Metadata = dict[str, Any]
"""GGUF keys to `str`, `bool`, `int`, `float`, numpy scalars, numpy arrays of numbers, or lists of strings."""


@dataclass
class ModelFile:
    """Metadata and tensors under their GGUF names, whatever they were read from."""

    name: str  # the path or repository, for messages
    metadata: Metadata
    tensors: dict[str, Tensor]
