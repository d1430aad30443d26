"""What every loader yields."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qcandle.base import cache
from qcandle.quant.tensor import Tensor

Metadata = dict[str, Any]
"""GGUF keys to `str`, `bool`, `int`, `float`, numpy scalars, numpy arrays of numbers, or lists of strings."""


@dataclass
class ModelFile:
    """Metadata and tensors under their GGUF names, whatever they were read from."""

    name: str  # the path or repository, for messages
    metadata: Metadata
    tensors: dict[str, Tensor]
    path: Path | None = None  # the file or the checkpoint's folder that a name led to
    repository: str | None = None  # on the Hub, if it was named by that

    @property
    def file_bytes(self) -> int:
        """The size of the files that the tensors are in, or of the tensors if they are in none."""
        sizes = {origin.path: origin.size for tensor in self.tensors.values() if (origin := tensor.origin)}
        return sum(sizes.values()) or sum(tensor.nbytes for tensor in self.tensors.values())

    def fingerprint(self) -> str:
        """Equal for copies of a model. It covers the settings, and each tensor's type, shape and first row."""
        settings = sorted((key, str(value)) for key, value in self.metadata.items() if not isinstance(value, list))
        parts: list[str | bytes] = [repr(settings)]
        for name, tensor in sorted(self.tensors.items()):
            parts += [f"{name} {tensor.format.name} {tensor.shape}", tensor.read(0, min(1, tensor.rows)).tobytes()]
            tensor.release(0, min(1, tensor.rows))
        return cache.digest(*parts)

    def shares_tokens(self, other: "ModelFile") -> bool:
        """Models of one family, and the files of two converters, may differ in padding and a few control tokens."""
        ours, theirs = (file.metadata.get("tokenizer.ggml.tokens", []) for file in (self, other))
        return sum(a == b for a, b in zip(ours, theirs, strict=False)) > 0.98 * len(ours)


def bits_per_weight(tensors: Collection[Tensor]) -> float:
    weights = sum(tensor.rows * tensor.columns for tensor in tensors if tensor.format.size)
    return 8 * sum(tensor.nbytes for tensor in tensors) / max(weights, 1)
