"""Readers for GGUF, GGML, llama2.c and safetensors files, and the Hub."""

import os

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.loaders import gguf, ollama
from qcandle.loaders.binary import Reader
from qcandle.loaders.model_file import ModelFile

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a pickled PyTorch checkpoint, which is never opened",
    b"\x80\x02": "a pickled PyTorch checkpoint, which is never opened",
    b"\x1f\x8b": "a gzip archive",
    b"algg": "a GGML LoRA adapter, not a whole model",
    b"MZqFpD": "a llamafile, from which `unzip` can take the GGUF",
    b"\0\0\0\0\0\0\0\0": "filled with zeros at its start, as an unfinished download is",
}


def open_file(path: str | os.PathLike[str], **settings: float | None) -> ModelFile:
    """A GGUF, GGML, whisper.cpp or llama2.c file, told apart by content.

    `settings` are `context`, `norm_eps` and `rope_base`, for the older kinds that do not store them.
    """
    file = Reader(path)
    start = file.data[:16]
    if start.startswith(gguf.MAGIC):
        ignore_settings(file.path, settings)
        model = gguf.read_gguf(path)
        ollama.translate(model)
        return model

    from qcandle.loaders import ggml, llama2c, whisper_cpp

    if whisper_cpp.recognizes(file):
        ignore_settings(file.path, settings)
        return whisper_cpp.read_whisper_cpp(file)
    if start[:4] in ggml.CONTAINERS:
        return ggml.read_ggml(file, settings)
    if llama2c.recognizes(file):
        return llama2c.read_llama2c(file, settings)
    if start[4:9] == b"\0\0\0\0{":
        raise QcandleError(f"{file.path} is one safetensors file. Give the checkpoint's folder, with its config.json.")
    kinds = (kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic))
    raise QcandleError(
        f"{file.path} is {next(kinds, f'not a model file (it starts with {start!r})')}. "
        "Give a GGUF, GGML or llama2.c file, or a folder of safetensors."
    )


def ignore_settings(name: str, settings: dict[str, float | None]) -> None:
    if given := [key for key, value in settings.items() if value is not None]:
        log.warning("Ignoring %s: %s stores its own. Only GGML and llama2.c files need it.", ", ".join(given), name)
