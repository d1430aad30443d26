"""The models on this machine: downloads, conversions and Ollama's. Listing them uses no network."""

import contextlib
import difflib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qcandle import models
from qcandle.api import mmproj, resolve, usage
from qcandle.api.description import quant_name
from qcandle.base import cache, system
from qcandle.base.errors import QcandleError
from qcandle.base.report import quiet
from qcandle.converter import source
from qcandle.converter.checkpoint import from_checkpoint
from qcandle.loaders import gguf, hub, hub_cache, locate, ollama_store
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import spelling
from qcandle.text.template_files import checkpoint_templates


@dataclass(frozen=True)
class Entry:
    name: str  # it works wherever a model does
    location: str  # the same model, in a form that needs no network
    path: Path  # the weights: a file, or a checkpoint's folder
    files: list[Path]  # what it takes on disk, which for Ollama's is not ours to remove
    family: str = "?"
    quant: str = "?"
    task: str | None = None  # one of `models.TASKS`; None if qcandle cannot run it
    ollama: bool = False
    repository: hub_cache.Repository | None = field(default=None, repr=False)

    @property
    def cached_files(self) -> list[Path]:
        """What qcandle has made from it, other than conversions."""
        return sorted(cache.folder().glob(f"repacked/*-{cache.path_digest(self.path)}-*.bin"))

    @property
    def size(self) -> int:
        return disk_bytes([*self.files, *self.cached_files])

    @property
    def last_use(self) -> float | None:
        return usage.last_use(self.path)


def disk_bytes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file() and not path.is_symlink())


def entries() -> list[Entry]:
    """Sorted by name. What other programs have downloaded is left out, unless qcandle can read it."""
    repositories = hub_cache.repositories()
    downloads = [entry for repository in repositories for entry in _downloads(repository)]
    found = [*downloads, *_conversions([entry for entry in downloads if entry.path.is_dir()]), *_of_ollama()]
    described = (replace(entry, **_describe(entry.path, file_state(entry.path))) for entry in found)
    kept = (entry for entry in described if entry.task or not entry.path.is_dir())
    return sorted(kept, key=lambda entry: entry.name.lower())


def matching(name: str, listed: list[Entry]) -> list[Entry]:
    """The entry with this name, in any spelling of its quant; for `owner/repo` or a folder, all its entries."""
    if own := ollama_store.find(name):
        name = own.name
    wanted = locate.repository_name(name) or (os.path.abspath(os.path.expanduser(name)) if name else "")

    def forms(text: str) -> tuple[str, str]:
        model, quant = locate.split_name(text)
        return model.lower(), locate.canonical(quant or "")

    return [
        entry
        for entry in listed
        if entry.name == name or forms(wanted) in (forms(entry.name), (forms(entry.name)[0], ""))
    ]


def pull(model: str, threads: int | None = None) -> Entry:
    """Downloads and converts whatever running it would."""
    file = resolve.open_model(model, threads=threads)
    models.identify(file)
    mmproj.fetch_tower(file, threads)
    held = {Path(path).resolve() for path in {tensor.origin.path for tensor in file.tensors.values() if tensor.origin}}
    for entry in entries():
        if entry.path.resolve() in held:
            return entry
    raise QcandleError(f"There is nothing to pull: {model} runs where it is. Give owner/repo on the Hugging Face Hub.")


def removable(name: str) -> list[Entry]:
    """What `remove` would be given for this name. Anything else is refused, with the reason."""
    listed = entries()
    if chosen := matching(name, listed):
        if chosen[0].ollama and not chosen[0].cached_files:
            own = chosen[0].name.removeprefix(ollama_store.PREFIX)
            raise QcandleError(f"{name} belongs to Ollama. Remove it with `ollama rm {own}`.")
        return chosen
    if os.path.exists(name):
        raise QcandleError(f"{name} is your own, and qcandle removes only what was downloaded or is in its cache.")
    close = difflib.get_close_matches(name, [entry.name for entry in listed], cutoff=0.5)
    hint = f"The closest are {', '.join(close)}." if close else "`qcandle list` shows the names."
    raise QcandleError(f"There is no model named {name!r}. {hint}")


def remove(entry: Entry) -> int:
    """Returns the bytes freed. Of Ollama's models, only what qcandle has cached goes."""
    paths = [*([] if entry.ollama else entry.files), *entry.cached_files]
    if any(map(system.in_use, paths)):
        raise QcandleError(f"{entry.name} is in use, and was not removed. Close the program that has it open.")
    freed = disk_bytes(paths)
    usage.forget(entry.path)
    for path in paths:
        path.unlink(missing_ok=True)
    if entry.repository:
        entry.repository.remove_if_empty()
    return freed


def _downloads(repository: hub_cache.Repository) -> Iterator[Entry]:
    snapshots = list(repository.snapshots())
    places = {file: folder for folder, files in reversed(snapshots) for file in locate.single_files(files)}
    labels = {file: locate.split_quant(file.rpartition("/")[2])[1] for file in places}
    for file, folder in places.items():
        unique = labels[file] and [*map(spelling, labels.values())].count(spelling(labels[file])) == 1
        parts = {part.as_posix() for part in gguf.parts(Path(file))}
        if len(places) == 1:  # a projector goes with the last model that can use it
            parts |= {name for _, files in snapshots for name in files if "mmproj" in name}
        if owned := repository.owned(parts.__contains__):
            name, path = f"{repository.name}:{labels[file] if unique else file}", folder / file
            yield Entry(name, str(path), path, owned, repository=repository)
    checkpoints = [folder for folder, files in snapshots if locate.is_checkpoint(files)]
    if checkpoints and (owned := repository.owned(hub.is_checkpoint_file)):
        yield Entry(repository.name, str(checkpoints[0]), checkpoints[0], owned, repository=repository)


def _conversions(checkpoints: list[Entry]) -> Iterator[Entry]:
    """One whose source is gone or unknown is listed under its own path."""
    for path in sorted(cache.folder().glob("models/*.gguf")):
        if not (match := resolve.CONVERTED.fullmatch(path.name)):
            continue
        sources = [(entry.name, entry.path) for entry in checkpoints]
        sources += [
            (str(folder), folder) for folder in [usage.source_of(path)] if folder and _is_own_checkpoint(folder)
        ]
        mix, name, location = match["mix"], str(path), str(path)
        for source_name, folder in sources:
            if path.name.startswith(resolve.conversion_prefix(folder, mix)):
                name, location = f"{source_name}:{mix}", f"{folder}:{mix}"
        yield Entry(name, location, path, resolve.conversion_files(path))


def _is_own_checkpoint(folder: Path) -> bool:
    return (folder / "config.json").is_file() and locate.stable_folder(folder) == folder


def _of_ollama() -> Iterator[Entry]:
    for model in ollama_store.models():
        with contextlib.suppress(QcandleError):  # a cloud model has no weights
            files = [path for kind in ("model", "projector", "adapter") for path in model.layers(kind)]
            yield Entry(model.name, model.name, model.weights, files, ollama=True)


def file_state(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return (status := path.stat()).st_size, status.st_mtime_ns
    return None


def read_headers(path: Path) -> ModelFile:
    """A file, or a checkpoint with its chat template. Nothing is converted."""
    file = from_checkpoint(path) if path.is_dir() else source.open_source(path)
    return replace(file, metadata=file.metadata | (checkpoint_templates(path) if path.is_dir() else {}), path=path)


@functools.lru_cache(1024)
def _describe(path: Path, state: object) -> dict[str, Any]:
    """As many of an entry's family, quant and task as its headers give."""
    facts = {}
    with contextlib.suppress(QcandleError), quiet():
        file = read_headers(path)
        facts["family"] = str(file.metadata.get("general.architecture", "?"))[:40]
        facts["quant"] = quant_name(path, file)
        facts["task"] = models.task(file)
    return facts
