"""Finds the vision tower of a model. A chat with no image never comes here."""

import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from qcandle import models
from qcandle.api import resolve
from qcandle.base.errors import QcandleError
from qcandle.base.report import log, quiet
from qcandle.converter import mixes
from qcandle.loaders import ollama_store
from qcandle.loaders.gguf import read_gguf
from qcandle.loaders.locate import canonical, split_quant
from qcandle.loaders.model_file import ModelFile
from qcandle.models import vision
from qcandle.models.vision.tower import Tower

_PREFERRED = ("Q80", "F16", "BF16", "F32")

Mismatch = Callable[[Tower], str | None]
"""Why the text model cannot use a tower."""


def _listed(files: list[str]) -> list[str]:
    """The mmproj files of a listing, in the order of preference of their types."""

    def rank(file: str) -> int:
        quant = canonical(split_quant(file)[1])
        return _PREFERRED.index(quant) if quant in _PREFERRED else len(_PREFERRED)

    towers = sorted(file for file in files if re.search(r"(^|/)(?!\.)[^/]*mmproj[^/]*\.gguf$", file, re.I))
    return sorted(towers, key=rank)


def _model_of(file: str) -> str:
    """The model that a file is named for. `mmproj-model-f16.gguf` and `mmproj-F16.gguf` name none."""
    return re.sub(r"mmproj|model|[\W_]", "", split_quant(re.sub("mmproj", "", Path(file).name.lower()))[0])


def _named_for(model: str, files: list[str]) -> list[str]:
    """Those of `files` that may be this model's. Fine-tunes of one model have towers of one shape, so names decide."""
    own = _model_of(model)
    names = [name for name in map(_model_of, files) if own.startswith(name)]
    if not names and len(set(map(_model_of, files))) > 1:
        raise QcandleError(f"Several towers fit {model}. Choose one with --mmproj: {', '.join(files)}.")
    return [file for file in files if not names or _model_of(file) == max(names, key=len)]


def _in_folder(folder: Path, model: Path, mismatch: Mismatch) -> ModelFile | None:
    fitting, problems = {}, []
    for name in _listed(os.listdir(folder) if os.access(folder, os.R_OK) else []):
        try:
            fitting[name] = _checked(read_gguf(folder / name), model.name, mismatch)
        except QcandleError as error:
            problems.append(error)
    if problems and not fitting:
        raise problems[0]
    if not fitting:
        return None
    chosen = _named_for(model.name, list(fitting))[0]
    log.info("Reading images with %s.", chosen)
    return fitting[chosen]


def _checked(file: ModelFile, model: str, mismatch: Mismatch) -> ModelFile:
    if reason := mismatch(vision.identify(file)):
        raise QcandleError(f"{file.name} is not the vision tower of {model}: {reason}. Give its own with --mmproj.")
    return file


def _of_checkpoint(folder: Path, model: ModelFile, threads: int | None) -> ModelFile | None:
    from qcandle.api.conversion import Conversion

    mix = next((name for name, id in mixes.FILE_TYPES.items() if id == model.metadata.get("general.file_type")), "")
    if not (conversion := Conversion.of_tower(folder, mixes.tower_mix(mix))):
        return None
    return resolve.cached(folder, mix, [folder], lambda: conversion, threads, resolve.TOWER)


def _beside(model: ModelFile, mismatch: Mismatch, threads: int | None) -> ModelFile | None:
    if not (path := model.path):
        return None
    if path.is_dir():
        return _of_checkpoint(path, model, threads)
    if (ollama := ollama_store.find(model.name)) and ollama.weights.absolute() == path:
        return next(map(read_gguf, ollama.layers("projector")), None)
    if model.repository:
        from qcandle.loaders import hub

        found = hub.fetch_beside(model.repository, path, lambda files: _named_for(path.name, _listed(files))[:1])
        return read_gguf(found) if found else None
    found_here = _in_folder(path.parent, path, mismatch)
    by_quant = not split_quant(path.parent.name)[0]  # a split model is often in a folder named for its quant
    return _in_folder(path.parent.parent, path, mismatch) if by_quant and not found_here else found_here


def _may_have_tower(model: ModelFile) -> bool:
    return any(model.metadata.get("general.architecture") in tower.readers for tower in vision.TOWERS.values())


def has_tower(model: ModelFile, given: object = None) -> bool:
    """Whether one is on this machine, judging by headers. It converts and downloads nothing."""
    from qcandle.converter import mmproj

    def mismatch(tower: Tower) -> str | None:
        fits = architecture in tower.readers and tower.text_width == models.identify(model).width
        return None if fits else "it is another model's"

    architecture = model.metadata.get("general.architecture")
    with contextlib.suppress(QcandleError), quiet():
        if _may_have_tower(model) and model.path and model.path.is_dir() and given is None:
            return bool(mmproj.tower_family(model.path))
        return _may_have_tower(model) and bool(given or _beside(replace(model, repository=None), mismatch, None))
    return False


def fetch_tower(model: ModelFile, threads: int | None) -> None:
    """Downloads or converts the model's tower, if it has one, so that images work offline."""
    try:
        if _may_have_tower(model):
            _beside(model, lambda tower: None, threads)
    except QcandleError as error:
        log.warning("%s will not read images. %s", model.name, error)


def open_tower(
    model: ModelFile, given: str | os.PathLike[str] | None, mismatch: Mismatch, threads: int | None
) -> ModelFile:
    """`given` is an mmproj file, or a checkpoint's folder."""
    name = Path(model.name).name
    if not _may_have_tower(model):
        file = None
    elif given is None:
        file = _beside(model, mismatch, threads)
    else:
        file = _of_checkpoint(Path(given), model, threads) if os.path.isdir(given) else read_gguf(given)
    if file is None:
        raise QcandleError(
            f"{name} cannot read images: it has no vision tower. Use SmolVLM, Gemma 3, Gemma 4 or Qwen3.5, "
            "with its mmproj file beside it or given by --mmproj."
        )
    return _checked(file, name, mismatch)
