"""Resolves a path or a repository name, with its optional `:QUANT`, to a local file or checkpoint folder."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.loaders import gguf, ollama_store
from qcandle.loaders.safetensors import ADAPTER_CONFIG, ADAPTER_WEIGHTS, only_adapter
from qcandle.quant.formats import spelling

TO_RUN = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16", "F32")
TO_CONVERT = ("F32", "BF16", "F16", "Q8_0")
"""Which of several files is taken when no quant is named."""

_REPOSITORY = re.compile(r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(\w[\w.-]*/[\w.-]+)/?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".bin", ".safetensors", ".json", ".model")
_CHECKPOINT_FILE = re.compile(r"config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")  # stands for its folder
_QUANT = re.compile(r"(?<![a-z0-9])(?:[it]?q\d(?:_?[a-z0-9]{1,3}(?![a-z0-9]))*|bf16|fp?16|fp?32|[mn][xv]fp4)", re.I)
_ALIASES = {"FP16": "F16", "FP32": "F32", "Q3K": "Q3KM", "Q4K": "Q4KM", "Q5K": "Q5KM"}


def canonical(quant: str) -> str:
    """The form in which `q4k`, `Q4_K` and `Q4_K_M` are equal."""
    return _ALIASES.get(spelling(quant), spelling(quant))


def split_quant(name: str) -> tuple[str, str]:
    """A file's name as what precedes its quant, and that quant ("" if it names none)."""
    match = gguf.PART.fullmatch(name)
    stem = match[1] if match else re.sub(r"\.(gguf|bin)$", "", name)
    found = list(_QUANT.finditer(stem))
    return (stem[: found[-1].start()].rstrip("-_."), found[-1][0].upper()) if found else (stem, "")


def split_name(name: str) -> tuple[str, str | None]:
    """`MODEL:QUANT` as its two parts. A path that exists is never split."""
    match = None if os.path.exists(name) else re.fullmatch(r"(.{2,}):(\w[^:\\]*)", name)
    return (match[1], match[2]) if match else (name, None)


def repository_name(model: object) -> str | None:
    """`owner/repo[:QUANT]`, if it means a repository on the Hub. A local path takes precedence."""
    if not isinstance(model, str):
        return None
    name, quant = split_name(model)
    match = (
        None if os.path.exists(name) or (name.endswith(_FILE_SUFFIXES) and not quant) else _REPOSITORY.fullmatch(name)
    )
    return match and match[1] + f":{quant}" * bool(quant)


def stable_folder(folder: Path) -> Path:
    """A checkpoint in the Hub's cache is in a folder named for its commit. Its repository's folder outlasts that."""
    return folder.parent.parent if folder.parent.name == "snapshots" else folder


def repository_of(path: Path) -> str | None:
    """`owner/repo`, if this file or checkpoint is in the Hub's cache."""
    match = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/", Path(os.path.abspath(path)).as_posix())
    return f"{match[1]}/{match[2]}" if match else None


def model_name(path: Path) -> str:
    """Without its owner and its quant."""
    path = Path(os.path.abspath(path.parent if path.name == ADAPTER_CONFIG else path))
    if path.is_dir():
        return re.sub(r"^models--.*?--", "", stable_folder(path).name)
    return split_quant(path.name)[0] or path.stem


def single_files(files: list[str]) -> list[str]:
    """The single-file models in a listing. A split one appears as its first part."""
    found = {
        re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-00001\1", file)
        for file in files
        if re.search(r"\.gguf$|ggml[^/]*\.bin$", file, re.I) and not re.search(r"mmproj|imatrix\.gguf|(^|/)\.", file)
    }
    return sorted(found)


def is_checkpoint(files: list[str]) -> bool:
    return "config.json" in files and any(file.endswith(".safetensors") and "/" not in file for file in files)


def choose(name: str, files: list[str], quant: str | None, converting: bool) -> str | None:
    """The one of a folder's or repository's `files` that `quant` (or a file name) means; None for its safetensors."""
    if quant in files:
        return quant
    models = {file: split_quant(file.rpartition("/")[2])[1] for file in single_files(files)}
    checkpoint = is_checkpoint(files)
    if not models or (checkpoint and converting):
        return None
    for wanted in [quant] if quant else TO_CONVERT if converting else TO_RUN:
        matches = [file for file, label in models.items() if canonical(label) == canonical(wanted)]
        matches = matches or [file for file in models if spelling(file).endswith(spelling(wanted) + "GGUF")]
        if len({split_quant(file.rpartition("/")[2])[0] for file in matches}) > 1:
            raise QcandleError(f"{name} has several {wanted} files. Name one as {name}:FILE: {', '.join(matches)}.")
        if matches:
            return min(matches, key=len)  # the same model may be there both whole and split
    if checkpoint:
        return None
    if len(models) == 1 and not quant:
        return next(iter(models))
    offered = ", ".join(sorted({label or file for file, label in models.items()}))
    problem = f"has no {quant}" if quant else "has several files"
    raise QcandleError(f"{name} {problem}. Choose one as {name}:QUANT from {offered}.")


def _note_choice(name: str, files: list[str], chosen: str | None, converting: bool) -> None:
    """Says which was taken of several files, and why: as a warning if they are not all quants of one model."""
    if others := [file for file in single_files(files) if file != chosen]:
        stem, *stems = (split_quant(file.rpartition("/")[2])[0].lower() for file in (chosen or "", *others))
        say = log.info if all(other.startswith(stem) for other in stems) else log.warning
        listed = ", ".join(others[:3]) + (f" and {len(others) - 3} more" if len(others) > 3 else "")
        label = canonical(split_quant((chosen or "").rpartition("/")[2])[1])
        if converting or not chosen:
            reason = "the most precise source"
        elif label == canonical(TO_RUN[0]):
            reason = "the usual balance of size and quality"
        else:
            reason = f"the nearest to {TO_RUN[0]}, which is the usual balance of size and quality"
        taken = chosen or "the safetensors"
        say("Using %s of %s: %s. It also has %s. Name one as %s:QUANT or :FILE.", taken, name, reason, listed, name)


def locate(
    model: str | os.PathLike[str],
    converting: bool = False,
    weights: bool = True,
    precheck: Callable[[Path], object] | None = None,
    adapter: bool = False,
    headers: Path | None = None,
) -> tuple[Path, str | None]:
    """A model file or a checkpoint folder, downloaded if need be, and the `:QUANT` that a checkpoint was asked in.

    `converting` prefers the most precise source. Without `weights`, a checkpoint's are not downloaded. `precheck` gets
    the folder of its small files first, and can refuse it. A PEFT adapter comes as its config file: if an `adapter` is
    wanted, or if it is all that there is to convert. With a folder for `headers`, a download takes only those.
    """
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise QcandleError(f"The model is {model!r}. Give a file, a folder, or owner/repo on the Hugging Face Hub.")
    if found := ollama_store.find(model):
        return found.weights, None
    name, quant = split_name(os.path.expanduser(model))
    path = Path(name)

    def is_adapter(files: list[str]) -> bool:
        alone = converting and weights and not single_files(files) and only_adapter(files)
        return ADAPTER_CONFIG in files and not quant and (adapter or alone)

    if os.path.isdir(name):
        files = os.listdir(path) if os.access(path, os.R_OK) else []
        if is_adapter(files):
            return path / ADAPTER_CONFIG, None
        file = choose(name, files, quant, converting) if quant or (weights and not is_checkpoint(files)) else None
        if weights and not quant:
            _note_choice(name, files, file, converting)
        return (path / file, None) if file else (path, quant)
    if os.path.exists(name) and not quant:
        if path.name == ADAPTER_WEIGHTS and (adapter or converting):
            return path.with_name(ADAPTER_CONFIG), None
        return (path.parent if _CHECKPOINT_FILE.fullmatch(path.name) else path), None
    if not (repository := repository_name(model)):
        raise QcandleError(
            f"{model} does not exist. Give a file, a folder, owner/repo on the Hugging Face Hub, or a name from "
            "`qcandle list`."
        )

    from qcandle.loaders import hub

    def choose_listed(files: list[str]) -> str | None:
        if is_adapter(files):
            return ADAPTER_CONFIG
        file = choose(name, files, quant, converting or not weights)
        if weights and not quant:
            _note_choice(name, files, file, converting)
        return file

    path = hub.fetch(repository.partition(":")[0], choose_listed, weights, precheck, headers)
    return path, quant if path.is_dir() else None
