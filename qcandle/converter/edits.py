"""The changes that a user makes to a model's metadata: its name, its chat template, and any other key."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcandle import models
from qcandle.base.errors import QcandleError, naming
from qcandle.base.report import log
from qcandle.loaders.model_file import Metadata, ModelFile

_KEY = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)
_COMPUTED = re.compile(r"general\.(architecture|type|alignment|file_type|quantization_version)|split\..*")
_EXPLICIT: dict[str, Any] = {"str": "", "int": 0, "float": 0.0, "bool": False}  # as in llama.cpp's --override-kv

_STANDARD: dict[str, Any] = {
    r"general\.(tags|languages)": [],
    r"general\.sampling\.(top_k|penalty_last_n|mirostat)": np.int32(0),
    r"general\.sampling\.(?!sequence).*": 0.0,
    r"general\..*\.count|tokenizer\.ggml\..*_token_id": 0,
    r"tokenizer\.ggml\.add_.*": False,
    r"general\..*|tokenizer\.chat_template(\..*)?": "",
}
"""A value of the type that readers expect for these keys, where the source lacks them. The first match decides."""


class Argument(str):
    """A value from a command line, which may spell a number or a list."""


@dataclass(frozen=True)
class Edits:
    """The fields are the arguments of `qcandle.convert` that have these names."""

    name: str | None = None
    chat_template: str | os.PathLike[str] | None = None
    metadata: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.name is not None and not (isinstance(self.name, str) and self.stem):
            raise QcandleError(f"The name {self.name!r:.80} has no letter or digit. Give one such as My-Model-7B.")
        if not isinstance(self.chat_template, str | os.PathLike | None):
            raise QcandleError(f"The chat template is {self.chat_template!r:.80}. Give a name or a Jinja file.")
        if not isinstance(self.metadata, Mapping | None):
            raise QcandleError('metadata must be a dict, such as {"general.author": "Ada"}.')
        for key in self.metadata or ():
            if not (isinstance(key, str) and _KEY.fullmatch(key)):
                raise QcandleError(f"{key!r:.80} is not a GGUF key. Give one such as general.author.")
            if _COMPUTED.fullmatch(key):
                raise QcandleError(f"{key} follows from the model and its types. Leave it out of --metadata.")

    @property
    def stem(self) -> str | None:
        """The name as the start of a file's."""
        return self.name and re.sub(r"[^\w.+-]+", "-", self.name).strip("-.")

    def applied(self, file: ModelFile) -> Metadata:
        """The file's metadata after the edits. A model that they would break is refused."""
        metadata = dict(file.metadata) if self.chat_template is None else _with_template(file, self.chat_template)
        for key, value in (self.metadata or {}).items():
            if value is not None:
                metadata[key] = _typed(key, value, file.metadata)
            elif metadata.pop(key, None) is None:
                log.warning("%s has no %s to remove. `qcandle inspect` lists its keys.", file.name, key)
        if self.name:
            metadata["general.name"] = self.name
        with naming("With --metadata"):
            _check(ModelFile(file.name, metadata, file.tensors), {key.split(".")[0] for key in self.metadata or ()})
        return metadata


def _with_template(file: ModelFile, choice: str | os.PathLike[str]) -> Metadata:
    """The old templates go, or the one for tools would still be chosen. A reranker's prompt is not for chats."""
    from qcandle.models.pooling import RERANK_TEMPLATE
    from qcandle.text import template_files
    from qcandle.text.template import ChatTemplate
    from qcandle.text.tokenizer import Tokenizer

    templates = template_files.choose(file.metadata, choice)
    if RERANK_TEMPLATE in file.metadata:
        templates = {"rerank": file.metadata[RERANK_TEMPLATE]} | templates
    kept = {key: value for key, value in file.metadata.items() if not key.startswith(template_files.KEY)}
    metadata = kept | template_files.as_metadata(templates)
    if "tokenizer.ggml.tokens" not in metadata:
        raise QcandleError(f"{file.name} has no tokenizer, so a chat template is of no use. Add one with --tokenizer.")
    template = ChatTemplate(Tokenizer(metadata), metadata)
    with naming(os.fspath(choice)):
        template.render([{"role": "user", "content": "Hello"}])
    return metadata


def _check(file: ModelFile, namespaces: set[str]) -> None:
    if (architecture := str(file.metadata.get("general.architecture"))) not in models.ARCHITECTURES:
        return
    if architecture in namespaces and file.tensors:
        models.build(file, program=models.main_program(file))
    if "tokenizer" in namespaces and "tokenizer.ggml.tokens" in file.metadata:
        from qcandle.text.tokenizer import Tokenizer

        Tokenizer(file.metadata)


def _typed(key: str, value: Any, metadata: Metadata) -> Any:
    """llama.cpp refuses a file in which a key has another type than it expects, so a known key keeps its type."""
    like = metadata.get(key, next((like for keys, like in _STANDARD.items() if re.fullmatch(keys, key)), None))
    known, given = like is not None, value
    if isinstance(value, Argument):
        kind, colon, text = value.partition(":")
        if explicit := bool(colon) and kind in _EXPLICIT:
            like = like if known and _kind(like) == _kind(_EXPLICIT[kind]) else _EXPLICIT[kind]
        value, known = _parsed(text if explicit else str(value), like), known or explicit
    try:
        result = _converted(value, value if like is None else like)
    except (TypeError, ValueError, ArithmeticError):
        wanted = "a string, a number, a boolean or a list of one kind" if like is None else _kind(like)
        raise QcandleError(f"{key} takes {wanted}, and cannot hold {given!r:.80}. Correct --metadata.") from None
    if not known and ("." not in key or key.startswith((f"{metadata.get('general.architecture')}.", "tokenizer."))):
        log.warning("Adding the new key %s as %s. Check its name and type; TYPE:VALUE sets one.", key, _kind(result))
    return result


def _parsed(text: str, like: Any) -> Any:
    if isinstance(like, str):
        return text
    listed = isinstance(like, list | np.ndarray)
    if listed and not text.lstrip().startswith("["):
        items = [item.strip() for item in text.split(",") if item.strip()]
        return items if isinstance(like, list) else [_parsed(item, 0) for item in items]
    try:
        value = json.loads(text.lower() if text.lower() in ("true", "false") else re.sub(r"^\.(?=\d)", "0.", text))
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, dict | str | None) else value


def _kind(value: Any) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return "a list of strings" if all(isinstance(item, str) for item in value) else "a list of numbers"
    if isinstance(value, str):
        return "a string"
    return {"b": "true or false", "i": "an integer", "u": "an integer", "f": "a float"}[np.asarray(value).dtype.kind]


def _converted(value: Any, like: Any) -> Any:
    """`value` in the GGUF type of `like`. It raises if that would change the value."""
    if isinstance(like, str) or (isinstance(like, list | tuple) and all(isinstance(item, str) for item in like)):
        items = [value] if isinstance(like, str) else value
        if not (isinstance(items, list | tuple) and all(isinstance(item, str) for item in items)):
            raise TypeError
        return str(value) if isinstance(like, str) else list(items)
    given, usual = np.asarray(value), np.asarray(like)
    if given.ndim != usual.ndim or given.ndim > 1 or given.dtype.kind not in "biuf":
        raise TypeError
    dtype = usual.dtype
    if not isinstance(like, np.generic | np.ndarray):  # Python's numbers take 32 bits
        integer = np.uint32 if usual.ndim == 0 and usual >= 0 else np.int32
        dtype = np.dtype({"b": bool, "f": np.float32}.get(dtype.kind, integer))
    with np.errstate(all="raise"):
        result = given.astype(dtype)
    exact = np.isfinite(result) if dtype.kind == "f" else result == given
    if not exact.all() or (given.dtype.kind == "b" and dtype.kind != "b"):
        raise ValueError
    return result[()] if result.ndim or isinstance(like, np.generic) else result.item()
