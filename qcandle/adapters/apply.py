"""A model with adapters applied. Nothing is merged until rows are read, and a program reads the factors instead."""

import re
from collections.abc import Sequence

import numpy as np

from qcandle import models
from qcandle.adapters.adapter import EMBEDDING, OUTPUT, Adapter, Changes
from qcandle.adapters.channel_scales import ChannelScales
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.converter.checkpoint import equal_values
from qcandle.converter.encode import encode
from qcandle.loaders.model_file import ModelFile
from qcandle.models import weights
from qcandle.models.architecture import Architecture, tensor_rows
from qcandle.models.low_rank import Adapted, LowRank
from qcandle.quant.formats import F16, F32, Q8_0
from qcandle.quant.tensor import Tensor


def adapted(file: ModelFile, adapters: Sequence[tuple[Adapter, float]], running: bool) -> ModelFile:
    """If it is for `running`, whatever must be held whole is about as compact as the tensor that it replaces."""
    model, scales = models.identify(file), ChannelScales.read(file)
    tensors = _unfused(model, file, scales)
    changed = [(adapter, adapter.changes(model, scale)) for adapter, scale in adapters]
    tied = OUTPUT not in tensors and any(row.name == "output" for row in model.weights())
    if tied and EMBEDDING in tensors:  # in PEFT, what is trained of one of the two leaves the other as it was
        tensors[OUTPUT] = tensors[EMBEDDING]
    originals = dict(tensors)

    for adapter, changes in changed:
        _warn_of_other_base(adapter, file)
        for name, tensor in changes.saved.items():
            if name not in tensors:
                raise adapter.mismatch(f"it has no place for {name}")
            tensor = scales.scaled(name, tensor)
            tensors[name] = _compact(name, tensor, originals[name]) if running else tensor
        if tied and _keeps_tie(changes):
            tensors[OUTPUT] = tensors[EMBEDDING]

    updates: dict[str, Tensor] = {}
    for adapter, changes in changed:
        for name, update in changes.updates.items():
            if name not in tensors:
                raise adapter.mismatch(f"it has no place for {name}")
            if update.shape != tensors[name].shape:
                raise adapter.mismatch(f"its {name} has shape {list(update.shape)}, not {list(tensors[name].shape)}")
            updates[name] = _sum(updates[name], update) if name in updates else update
    whole = [name for name, update in updates.items() if running and not isinstance(update, LowRank)]
    for name in [*(whole if running else updates), *(name for _, changes in changed for name in changes.saved)]:
        if name.removesuffix("weight") + "scale" in tensors and originals[name].format.name == "NVFP4":
            raise QcandleError(
                f"{file.name}: nothing can be merged into {name}, an NVFP4 matrix with its own scale. "
                "Use the original weights."
            )
    if whole:
        log.warning(
            "Merging %d matrices, such as %s, in memory. `convert --lora` does that once.", len(whole), whole[0]
        )
    for name, update in updates.items():
        merged = Adapted.of(tensors[name], scales.scaled(name, update))
        tensors[name] = _compact(name, merged, originals[name]) if name in whole else merged

    if tied and tensors.get(OUTPUT) is tensors.get(EMBEDDING):
        tensors.pop(OUTPUT, None)
    metadata = file.metadata | scales.metadata()
    if tensors.get(EMBEDDING) is not originals.get(EMBEDDING):
        metadata[f"{model.name}.vocab_size"] = tensors[EMBEDDING].rows
    return ModelFile(file.name, metadata, tensors)


def _unfused(model: Architecture, file: ModelFile, scales: ChannelScales) -> dict[str, Tensor]:
    """The tensors under the names of the family's table. The parts of a fused matrix take over its scales."""
    tensors = dict(file.tensors)
    for prefix, table in model.tables():
        weights.split_fused(model.settings, prefix, {row.name: row for row in tensor_rows(prefix, table)}, tensors)
        for fused, parts in weights.FUSED.items():
            if (name := f"{prefix}{fused}.weight") in scales.columns and name not in tensors:
                scales.columns |= dict.fromkeys((f"{prefix}{part}.weight" for part in parts), scales.columns.pop(name))
    return tensors


def _keeps_tie(changes: Changes) -> bool:
    embedding, output = map(changes.saved.get, (EMBEDDING, OUTPUT))
    if embedding and output:
        return embedding.shape == output.shape and equal_values(embedding, output)
    return EMBEDDING in changes.frozen


def _sum(first: Tensor, second: Tensor) -> Tensor:
    if isinstance(first, LowRank) and isinstance(second, LowRank):
        return LowRank.of(np.hstack([first.b, second.b]), np.vstack([first.a, second.a]))
    return Adapted.of(first, second)


def _compact(name: str, tensor: Tensor, original: Tensor) -> Tensor:
    if original.format.block % Q8_0.block == 0:
        return encode(name, tensor, Q8_0)
    return encode(name, tensor, F16 if tensor.format is F32 and original.format is not F32 else tensor.format)


def _warn_of_other_base(adapter: Adapter, file: ModelFile) -> None:
    """Fine-tunes of one model have the same shapes, and only their names tell them apart."""

    def plain(name: object) -> str:
        return re.sub(r"[^a-z0-9]", "", str(name).lower())

    base, own = (
        plain(re.split(r"[/\\]", (adapter.base or "").rstrip("/\\"))[-1]),
        plain(file.metadata.get("general.name", "")),
    )
    if base not in plain(file.name) + own and not (own and own in base):
        log.warning("%s was trained on %.200s. Check that %s is that model.", adapter.name, adapter.base, file.name)
