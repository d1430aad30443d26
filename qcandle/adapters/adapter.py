"""What every kind of adapter file gives: changes to a model's tensors, under their GGUF names."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.models.architecture import Architecture
from qcandle.quant.tensor import Tensor

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"


@dataclass
class Changes:
    updates: dict[str, Tensor] = field(default_factory=dict)  # to be added; a `LowRank` wherever that is possible
    saved: dict[str, Tensor] = field(default_factory=dict)  # whole tensors, which replace the model's
    frozen: set[str] = field(default_factory=set)  # those of `saved` that were not trained, and so keep any tie


class Adapter(ABC):
    """Opening one refuses what is not supported. It needs no model until its `changes` are asked for."""

    def __init__(self, name: str, files: list[Path]) -> None:
        self.name, self.files = name, files
        self.base: str | None = None  # the model that it says it was trained on
        self.tokenizer: Path | None = None

    @abstractmethod
    def changes(self, model: Architecture, scale: float) -> Changes:
        """`scale` multiplies the updates."""

    def mismatch(self, problem: str) -> QcandleError:
        base = f", {self.base:.200}" if self.base else ""
        return QcandleError(f"{self.name} does not fit this model: {problem}. Use the model it was trained on{base}.")

    def unsupported(self, feature: str) -> QcandleError:
        return QcandleError(
            f"{self.name} uses {feature}, which is not supported. Use a plain LoRA adapter, or merge this one into "
            "its base model with PEFT's merge_and_unload."
        )

    def factor(self, tensors: dict[str, Tensor], name: str) -> np.ndarray:
        """Removes an A or a B from `tensors`."""
        if name not in tensors:
            raise QcandleError(f"{self.name} lacks the tensor {name}. Download or save it again.")
        values = tensors.pop(name).dequantize()
        if values.ndim < 2 or not values.size or not np.isfinite(values).all():
            raise QcandleError(f"{self.name}: {name} is not a matrix of finite numbers. Download or train it again.")
        return values

    def check_ranks(self, name: str, b: np.ndarray, a: np.ndarray) -> None:
        if b.shape[-1] != a.shape[-2] or b.shape[:-2] != a.shape[:-2]:
            raise QcandleError(
                f"{self.name}: the factors of {name} have the shapes {list(b.shape)} and {list(a.shape)}, which cannot "
                "be multiplied. Download or save it again."
            )
