"""Models that can be loaded later, by name. Only making an offer may use the network: nothing done with one does."""

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qcandle import models
from qcandle.api import library, mmproj, resolve
from qcandle.api.description import Description
from qcandle.api.loaded import LoadedModel, load_model
from qcandle.api.lora import locate_adapter
from qcandle.api.needs import Needs
from qcandle.api.preset import Preset
from qcandle.base.checks import checked_number, checked_threads
from qcandle.base.errors import QcandleError, naming
from qcandle.base.report import log, quiet
from qcandle.converter import source
from qcandle.converter.mixes import mix_named
from qcandle.loaders import locate, ollama_store
from qcandle.loaders.model_file import ModelFile
from qcandle.models.pooling import EmbeddingSettings
from qcandle.runtime.devices import check_device, checked_cpu_experts, share_cpu_threads

RESERVED_TOKENS = 4096
"""A model is loaded only if there is also room for the state of so many."""

Adapters = tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Footprint:
    """Bytes of a loaded model."""

    shared: int  # the base's weights, which its adapters use too
    own: int  # all else but its state
    least_state: int


@dataclass(frozen=True)
class Offer:
    name: str
    location: str  # an absolute path, with `:QUANT` for a checkpoint, or one of Ollama's names
    adapters: Adapters
    version: object  # changes when the location comes to mean other weights
    description: Description
    options: Mapping[str, Any]  # for `load_model`

    @property
    def base(self) -> object:
        """Offers with the same one hold its weights once."""
        return self.location, self.version

    @property
    def key(self) -> object:
        """Offers with the same one are one model under two names."""
        return self.base, self.adapters

    def footprint(self) -> Footprint:
        """A checkpoint is converted first."""
        options, kv_type = self.options, self.options.get("kv_type", "f16")
        generates = self.description.task in ("chat", "complete")
        context = min(self.description.context, RESERVED_TOKENS) if generates else options["context"]
        base = needs = Needs(_open(self.location, options), context, kv_type)
        with quiet():  # loading will say the same
            if self.adapters:
                needs = Needs(_open(self.location, options, self.adapters), context, kv_type)
            draft = Needs(resolve.open_model(options["draft"])).model_bytes if options.get("draft") else 0
        return Footprint(base.weight_bytes, max(0, needs.model_bytes - base.weight_bytes) + draft, needs.state_bytes)

    def load(self, lender: LoadedModel | None) -> LoadedModel:
        """All models that are loaded in this way take turns on one pool of threads."""
        share_cpu_threads()
        options: dict[str, Any] = {**self.options, "lora": list(self.adapters)}
        return load_model(self.location, **options, called=self.name, lender=lender)


def check_options(options: Mapping[str, Any]) -> None:
    """Those that are wrong for any model."""
    checked_number("parallel", options["parallel"], int, 1)
    checked_number("context", options["context"], int, 1, optional=True)
    checked_threads(options["threads"])
    check_device(options["device"], checked_number("gpu_layers", options["gpu_layers"], int, 0, optional=True))
    checked_cpu_experts(options.get("cpu_experts"))


def of_library(options: Mapping[str, Any]) -> list[Offer]:
    """Those of `qcandle list` that can run, as they are now."""
    offers = []
    for entry in (entry for entry in library.entries() if entry.task):
        location = f"{entry.path}:{resolve.DEFAULT_MIX}" if entry.path.is_dir() else entry.location
        checkpoint, mix = (location, None) if entry.ollama else locate.split_name(location)
        home = Path(checkpoint) if mix else entry.path  # a conversion's vision tower is in its checkpoint
        state = library.file_state(entry.path)
        if listed := _listed(entry.name, entry.path, state, home, options.get("context")):
            with contextlib.suppress(QcandleError):  # Ollama has removed it a moment ago
                (context, description), preset = listed, Preset.of(location)
                description = replace(description, preset=preset, quant=mix or description.quant)
                version, own = (home, library.file_state(home)), {**options, "context": context}
                offers.append(Offer(entry.name, location, _adapters(preset), version, description, own))
    return offers


@functools.lru_cache(1024)
def _listed(
    name: str, path: Path, state: object, home: Path, longest: int | None
) -> tuple[int | None, Description] | None:
    """The context to ask for, and the description."""
    try:
        with quiet():
            file = replace(library.read_headers(path), name=name, path=home)
            context = _within_own(file, longest)
            return context, _describe(file, {"context": context})
    except (QcandleError, OSError) as error:
        log.warning("Not serving %s. %s", name, error)
        return None


def of_models(given: Sequence[str], adapters: Mapping[str, str], options: Mapping[str, Any]) -> list[Offer]:
    """Downloads and converts them. `adapters`, by name, go over the first. Of several, a context is an upper limit."""
    options = dict(options)
    loras = tuple(map(_local_adapter, options.pop("lora", None) or ()))
    if options.get("draft"):
        options["draft"] = _location(options["draft"], resolve.open_model(options["draft"], threads=options["threads"]))
    if options.get("tokenizer"):
        options["tokenizer"] = source.find_tokenizer(options["tokenizer"]).absolute()
    offers = []
    for model, name in _names(given).items():
        file = _open(model, options)
        if not options.get("mmproj") and file.repository and file.path and not file.path.is_dir():
            mmproj.fetch_tower(file, options.get("threads"))
        own = options | ({"context": _within_own(file, options.get("context"))} if len(given) > 1 else {})
        applied = loras or _adapters(Preset.of(model))
        offers.append(Offer(name, _location(model, file), applied, None, _describe(file, own), own))
    for name, adapter in adapters.items():
        if name.lower() in (offer.name.lower() for offer in offers):
            raise QcandleError(f"Two models would be named {name}. Give the adapter another name.")
        with naming(f"The adapter {name}"):
            offers.append(replace(offers[0], name=name, adapters=(*offers[0].adapters, _local_adapter(adapter))))
            offers[-1].footprint()  # one that does not fit its base fails now
    return offers


def _names(given: Sequence[str]) -> dict[str, str]:
    """A path is named by its last part, unless two would then be alike."""

    def name(model: str) -> str:
        if found := ollama_store.find(model):
            return found.name
        return locate.repository_name(model) or Path(os.path.abspath(model)).name.removesuffix(".gguf")

    names = {model: name(model) for model in given}
    uses = Counter(names.values())
    return {model: each if uses[each] == 1 else model for model, each in names.items()}


def _open(model: str, options: Mapping[str, Any], adapters: Adapters = ()) -> ModelFile:
    settings = {name: options.get(name) for name in ("tokenizer", "threads", "norm_eps", "rope_base")}
    return resolve.open_model(model, lora=list(adapters), **settings)  # type: ignore[arg-type]


def _location(model: str, file: ModelFile) -> str:
    if found := ollama_store.find(model):
        return found.name
    if file.path and file.path.is_dir():
        return f"{file.path}:{mix_named(locate.split_name(os.path.expanduser(model))[1] or resolve.DEFAULT_MIX)}"
    return str(file.path)


def _adapters(preset: Preset) -> Adapters:
    return tuple((str(adapter), 1.0) for adapter in preset.adapters)


def _local_adapter(given: str) -> tuple[str, float]:
    _, path, scale = locate_adapter(given)
    return str(path.absolute()), scale


def _within_own(file: ModelFile, context: int | None) -> int | None:
    return None if context is None else min(context, models.identify(file).context)


def _describe(file: ModelFile, options: Mapping[str, Any]) -> Description:
    preset, task = Preset.of(file.name), models.task(file)
    context = Needs(file, preset.context if options.get("context") is None else options["context"]).context
    if task in ("embed", "rerank"):
        metadata = {"tokenizer.ggml.model": "bert"} | file.metadata  # a checkpoint's headers have no tokenizer
        context = min(context, EmbeddingSettings.read(file.name, metadata, False).max_length)
    task = "chat" if task == "complete" and options.get("chat_template") else task
    return Description.of(file, task, context, mmproj.has_tower(file, options.get("mmproj")), preset)
