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
    tied = EMBEDDING in tensors and OUTPUT not in tensors and any(row.name == "output" for row in model.weights())
    if tied:  # in PEFT, training one of the two leaves the other as it was
        tensors[OUTPUT] = tensors[EMBEDDING]
    originals = dict(tensors)

    for adapter, changes in changed:
        if absent := (changes.saved.keys() | changes.updates.keys()) - tensors.keys():
            raise adapter.mismatch(f"it has no place for {min(absent)}")
        for name, tensor in changes.saved.items():
            tensor = scales.scaled(name, tensor)
            tensors[name] = _compact(name, tensor, originals[name]) if running else tensor
        if tied and _keeps_tie(changes):
            tensors[OUTPUT] = tensors[EMBEDDING]

    updates = _summed_updates(changed, tensors)
    merged = [name for name, update in updates.items() if not (running and isinstance(update, LowRank))]
    _refuse_scaled(model, tensors, [*merged, *(name for _, changes in changed for name in changes.saved)])
    for name, update in updates.items():
        tensors[name] = Adapted.of(tensors[name], scales.scaled(name, update))
    if running and merged:
        tensors |= {name: _compact(name, tensors[name], originals[name]) for name in merged}
        log.warning("Merging %s and %d more in memory. `convert --lora` does that once.", merged[0], len(merged) - 1)
    for adapter, _ in adapters:
        _warn_of_other_base(adapter, file)

    if tied and tensors[OUTPUT] is tensors[EMBEDDING]:
        del tensors[OUTPUT]
    metadata = file.metadata | scales.metadata()
    if tensors.get(EMBEDDING) is not originals.get(EMBEDDING):
        metadata[f"{model.name}.vocab_size"] = tensors[EMBEDDING].rows
    return ModelFile(file.name, metadata, tensors)


def _summed_updates(changed: list[tuple[Adapter, Changes]], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    updates: dict[str, Tensor] = {}
    for adapter, changes in changed:
        for name, update in changes.updates.items():
            if update.shape != tensors[name].shape:
                raise adapter.mismatch(f"its {name} has shape {list(update.shape)}, not {list(tensors[name].shape)}")
            updates[name] = _sum(updates[name], update) if name in updates else update
    return updates


def _refuse_scaled(model: Architecture, tensors: dict[str, Tensor], names: list[str]) -> None:
    """A matrix's `.scale` would also multiply what is merged into it, which is right only if the family declares it."""
    declared = {row.name for table in model.tables() for row in tensor_rows(*table)}
    for name in names:
        if (scale := f"{name.removesuffix('.weight')}.scale") in tensors and scale not in declared:
            raise QcandleError(
                f"{model.settings.source}: an adapter cannot be merged into {name}, which has a scale tensor, as NVFP4 "
                "matrices do. Use the original weights."
            )


def _unfused(model: Architecture, file: ModelFile, scales: ChannelScales) -> dict[str, Tensor]:
    """The tensors under the names of the family's table. The parts of a fused matrix take over its scales."""
    tensors = dict(file.tensors)
    for prefix, table in model.tables():
        rows = {row.name: row for row in tensor_rows(prefix, table)}
        weights.transform_legacy(model.settings, prefix, rows, tensors)
        weights.split_fused(model.settings, prefix, rows, tensors)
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
