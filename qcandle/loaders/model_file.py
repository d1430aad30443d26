"""What every loader yields."""

from collections.abc import Collection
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


def bits_per_weight(tensors: Collection[Tensor]) -> float:
    weights = sum(tensor.rows * tensor.columns for tensor in tensors if tensor.format.size)
    return 8 * sum(tensor.nbytes for tensor in tensors) / max(weights, 1)
