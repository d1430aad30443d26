"""Any source as GGUF-named metadata and tensors, with its tokenizer and its sampling defaults."""

import os
import re
from pathlib import Path

import numpy as np

from qcandle import loaders
from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError, SettingError
from qcandle.base.report import log
from qcandle.loaders import ggml, gguf, llama2c, whisper_cpp
from qcandle.loaders.binary import Reader
from qcandle.loaders.json_file import read_json
from qcandle.loaders.locate import locate, model_name
from qcandle.loaders.model_file import Metadata, ModelFile

_WORLD_VOCABULARY = "rwkv_vocab_v20230424.txt"

_SAMPLING: dict[str, tuple[str, type, float]] = {  # by generation_config.json's name: GGUF key, type, largest value
    "temperature": ("temp", float, 1e6),
    "top_k": ("top_k", np.int32, 1e9),
    "top_p": ("top_p", float, 1),
    "min_p": ("min_p", float, 1),
    "repetition_penalty": ("penalty_repeat", float, 1e6),
}


def _sampling_defaults(path: Path) -> Metadata:
    config, metadata = read_json(path) if path.exists() else {}, {}
    for name, (key, kind, largest) in _SAMPLING.items():
        try:
            if (value := config.get(name)) is not None:
                metadata[f"general.sampling.{key}"] = kind(checked_number(name, value, float, 0, largest))
        except SettingError as error:
            log.warning("Ignoring %s in %s: %s", name, path, error)
    return metadata


def find_tokenizer(source: str | os.PathLike[str]) -> Path:
    """A file, or a folder with a checkpoint's tokenizer."""
    path, _ = locate(source, weights=False)
    if path.is_dir() and not any(path.glob("*.json")) and not any(path.glob("*.model")):  # it holds other kinds
        return path / "tokenizer.bin" if (path / "tokenizer.bin").exists() else locate(path)[0]
    return path


def read_tokenizer(source: str | os.PathLike[str], rows: int | None = None) -> Metadata:
    """The `tokenizer.*` keys of a model file, a tokenizer's file, a folder or a repository."""
    from qcandle.text.export import export_tokenizer

    path = find_tokenizer(source)
    if path.is_dir():
        return export_tokenizer(path, rows)
    file = Reader(path)
    if file.data[:4] in (gguf.MAGIC, *ggml.CONTAINERS) or llama2c.recognizes(file):
        metadata = loaders.open_file(path).metadata
    else:
        metadata = llama2c.read_tokenizer(path) if path.suffix == ".bin" else export_tokenizer(path, rows)
    if "tokenizer.ggml.tokens" not in metadata:
        raise QcandleError(f"{source} holds no tokenizer. Give a tokenizer.json, a tokenizer.model or another GGUF.")
    return {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}


def precheck(folder: Path) -> None:
    """Refuses a checkpoint of an unknown architecture. It needs no weights."""
    from qcandle.converter.checkpoint import read_config

    read_config(folder)


def open_source(path: Path, tokenizer: str | os.PathLike[str] | None = None, **settings: float | None) -> ModelFile:
    """A model file or a checkpoint folder. `tokenizer` replaces its own; `settings` are those of `open_file`."""
    if path.is_dir():
        from qcandle.converter.checkpoint import from_checkpoint

        file = from_checkpoint(path)
        loaders.ignore_settings(file.name, settings)
        file.metadata |= {"general.name": model_name(path), **_sampling_defaults(path / "generation_config.json")}
        tokenizer = tokenizer or path
    else:
        file = loaders.open_file(path, **settings)
        if "general.architecture" not in file.metadata:
            from qcandle.converter.checkpoint import companion, from_bare_gguf, from_whisper_cpp

            bare = whisper_cpp.TOKENS not in file.metadata
            file = from_bare_gguf(path, file) if bare else from_whisper_cpp(path, file)
            if bare and not tokenizer and (architecture := file.metadata.get("general.architecture")):
                beside = (
                    path.with_name(_WORLD_VOCABULARY)
                    if architecture.startswith("rwkv")
                    else companion(path, "tokenizer")
                )
                tokenizer = beside if beside.exists() else None
    if tokenizer:
        replace_tokenizer(file, tokenizer)
    return file


def replace_tokenizer(file: ModelFile, tokenizer: str | os.PathLike[str]) -> None:
    embedding = file.tensors.get("token_embd.weight")
    keys = read_tokenizer(tokenizer, embedding.rows if embedding else None)
    if embedding and (count := len(keys["tokenizer.ggml.tokens"])) > embedding.rows:
        raise QcandleError(
            f"{tokenizer} has {count:,} tokens, but {file.name} has only {embedding.rows:,} embedding rows. "
            "Use the model's own tokenizer."
        )
    replaced = re.compile(r"tokenizer\.(?!chat_template|ggml\.token_type_count)")  # unless the tokenizer has them
    file.metadata = {key: value for key, value in file.metadata.items() if not replaced.match(key)} | keys
