"""llama.cpp's GGUF adapters: `NAME.lora_a` and `NAME.lora_b` for a model's tensor NAME, and one alpha for all."""

from pathlib import Path

import numpy as np

from qcandle.adapters.adapter import EMBEDDING, Adapter, Changes
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.loaders import open_file
from qcandle.loaders.model_file import ModelFile
from qcandle.models.architecture import Architecture, tensor_rows
from qcandle.models.config_reader import LARGEST, ConfigReader
from qcandle.models.low_rank import LowRank
from qcandle.quant.tensor import Tensor

_ALPHA = "adapter.lora.alpha"


class GgufAdapter(Adapter):
    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name, [path])
        file = open_file(path)
        metadata, tensors = ConfigReader(name, file.metadata), dict(file.tensors)
        if metadata.text("general.type", "model") != "adapter":
            raise QcandleError(f"{name} is not a LoRA adapter. Give a PEFT folder or a GGUF adapter.")
        if (kind := metadata.text("adapter.type")) != "lora":
            raise self.unsupported(f"the method {kind:.40}")
        if "adapter.alora.invocation_tokens" in metadata:
            raise self.unsupported("activated LoRA")
        self._architecture, alpha = metadata.text("general.architecture"), metadata.number(_ALPHA, 0, 0, LARGEST)
        self.base = metadata.text("general.base_model.0.name", "") or None
        self._factors = {}
        for target in dict.fromkeys(
            name.rpartition(".")[0] for name in tensors if name.endswith((".lora_a", ".lora_b"))
        ):
            b, a = (self.factor(tensors, f"{target}.lora_{side}") for side in "ba")
            b, a = (a, b.T) if target == EMBEDDING else (b, a)
            self.check_ranks(target, b, a)
            self._factors[target] = b * np.float32(alpha / b.shape[-1] or 1), a
        self._saved = tensors  # norms, as mergekit extracts them

    def changes(self, model: Architecture, scale: float) -> Changes:
        if self._architecture != model.name:
            raise self.mismatch(f"it is for the architecture {self._architecture:.80}, not {model.name}")
        changes = Changes(saved=dict(self._saved))
        for name, (b, a) in self._factors.items():
            pairs = zip(b.reshape(-1, *b.shape[-2:]) * np.float32(scale), a.reshape(-1, *a.shape[-2:]), strict=True)
            experts = [LowRank.of(*pair) for pair in pairs]
            changes.updates[name] = experts[0] if b.ndim == 2 else Tensor.stack(experts)
        shapes = {row.name: row.shape for table in model.tables() for row in tensor_rows(*table)}
        for name, tensor in (changes.saved | changes.updates).items():
            if name not in shapes:
                raise self.mismatch(f"it has no place for {name}")
            if tensor.shape != shapes[name]:
                raise self.mismatch(f"its {name} has shape {list(tensor.shape)}, not {list(shapes[name])}")
        return changes


def as_gguf(adapter: Adapter, model: Architecture) -> ModelFile:
    """Each matrix's own scaling is folded into its B."""
    changes, tensors = adapter.changes(model, 1.0), dict[str, Tensor]()
    updates = {name: update for name, update in changes.updates.items() if isinstance(update, LowRank)}
    resized = [name for name in changes.frozen if name == EMBEDDING and changes.saved[name].rows != model.vocabulary]
    if lost := [*(changes.saved.keys() - changes.frozen), *resized, *(changes.updates.keys() - updates.keys())]:
        raise QcandleError(
            f"{adapter.name} changes {min(lost)} in a way that a GGUF adapter cannot hold. Use it as it is with "
            "--lora, or merge it with `qcandle convert MODEL --lora ADAPTER`."
        )
    if changes.frozen:
        log.warning("Leaving out the adapter's copy of the base model's %s.", " and ".join(sorted(changes.frozen)))
    alpha = max(len(update.a) for update in updates.values())
    for name, update in updates.items():
        b, a = update.b * np.float32(len(update.a) / alpha), update.a
        b, a = (a.T, b) if name == EMBEDDING else (b, a)
        tensors |= {f"{name}.lora_a": Tensor.from_floats(a), f"{name}.lora_b": Tensor.from_floats(b)}
    metadata = {
        "general.architecture": model.name,
        "general.type": "adapter",
        "adapter.type": "lora",
        _ALPHA: float(alpha),
    }
    base = {"general.base_model.count": 1, "general.base_model.0.name": adapter.base} if adapter.base else {}
    return ModelFile(adapter.name, metadata | base, tensors)
