"""From what `--lora` and `lora=` are given to opened adapters, and to a model that has them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from qcandle import models
from qcandle.adapters import apply, gguf_file
from qcandle.adapters.adapter import EMBEDDING, OUTPUT, Adapter
from qcandle.adapters.peft_folder import PeftAdapter
from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.converter import checkpoint, source
from qcandle.loaders import open_file
from qcandle.loaders.locate import locate
from qcandle.loaders.model_file import ModelFile
from qcandle.loaders.safetensors import ADAPTER_CONFIG
from qcandle.models import rope
from qcandle.models.config_reader import ConfigReader

LARGEST_SCALE = 1000

Adapters = Sequence[tuple[Adapter, float]]


def open_adapters(lora: object) -> Adapters:
    """`PATH[:SCALE]`, a pair of a path and a scale, or a list of those."""
    several = isinstance(lora, list | tuple) and not _is_pair(lora)
    return [_open_scaled(each) for each in (lora if several else [lora])]  # type: ignore[attr-defined]


def _is_pair(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) == 2
        and not isinstance(value[1], str | os.PathLike | list | tuple)
    )


def _open_scaled(given: object) -> tuple[Adapter, float]:
    name, path, scale = locate_adapter(given)
    return open_adapter(name, path), scale


def locate_adapter(given: object) -> tuple[str, Path, float]:
    """Its name, its file on this machine, and its scale."""
    name, scale = given if isinstance(given, list | tuple) and len(given) == 2 else (given, 1.0)
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise QcandleError(f"The adapter is {given!r:.80}. Give a PEFT folder, a GGUF adapter, or owner/repo.")
    suffixed = isinstance(given, str) and re.fullmatch(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", given)
    if suffixed and not os.path.exists(os.path.expanduser(name)):
        name, scale = suffixed[1], float(suffixed[2])
    scale = checked_number("An adapter's scale", scale, float, -LARGEST_SCALE, LARGEST_SCALE)
    not_adapter = QcandleError(f"{name} has no {ADAPTER_CONFIG}. Give a PEFT folder, a GGUF adapter, or owner/repo.")

    def refuse(folder: Path) -> None:
        raise not_adapter

    path, quant = locate(name, converting=True, precheck=refuse, adapter=True)
    if quant:
        raise QcandleError(f"{name} should end in a scale, such as :0.5, not in :{quant}.")
    if path.is_dir():
        raise not_adapter
    return os.fspath(name), path, scale


def open_adapter(name: str, path: Path) -> Adapter:
    return PeftAdapter(name, path.parent) if path.name == ADAPTER_CONFIG else gguf_file.GgufAdapter(name, path)


def with_adapters(file: ModelFile, adapters: Adapters, own_tokenizer: bool, running: bool) -> ModelFile:
    """An adapter that saves embeddings brings its tokenizer, unless the user has given their `own_tokenizer`."""
    result = apply.adapted(file, adapters, running)
    before, after = (each.tensors.get(EMBEDDING) for each in (file, result))
    tokenizers = [adapter.tokenizer for adapter, _ in adapters if adapter.tokenizer]
    if tokenizers and not own_tokenizer and getattr(after, "base", after) is not before:
        source.replace_tokenizer(result, tokenizers[-1])
    return result


def as_gguf(adapter: Adapter, base: str | os.PathLike[str] | None) -> ModelFile:
    """Of the base model, only the settings are read or downloaded."""
    advice = "Name its base model with --base."
    if not (name := base or adapter.base):
        raise QcandleError(f"{adapter.name} does not say what it was trained on. {advice}")
    try:
        path, _ = locate(name, converting=True, weights=False)
    except QcandleError as error:
        raise QcandleError(f"{adapter.name} needs the settings of its base model: {error} {advice}") from None
    if path.is_dir():
        family, config = checkpoint.read_config(path)
        values = {key: value for key, value in family.from_config(config).items() if key not in rope.TENSORS}
        model, tied = family(ConfigReader(str(path), values)), config.flag("tie_word_embeddings", True)
    else:
        file = open_file(path)
        model, tied = models.identify(file), OUTPUT not in file.tensors
    result = gguf_file.as_gguf(adapter, model)
    if tied and any(name.startswith((EMBEDDING, OUTPUT)) for name in result.tensors):
        log.warning("llama.cpp cannot adapt tied embeddings, so only qcandle can use this file.")
    return result
