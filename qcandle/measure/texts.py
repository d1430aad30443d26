"""The texts on which models are compared: the user's files, or those in `held_out/`.

A language model wrote the built-in ones for this project, so no model has them by heart. They must never be used to
calibrate or to tune.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from qcandle import models
from qcandle.base.errors import QcandleError
from qcandle.base.text_files import PathName
from qcandle.loaders.model_file import ModelFile
from qcandle.text import chunks
from qcandle.text.tokenizer import Tokenizer

BUILT_IN = [Path(__file__).with_name("held_out") / f"{kind}.txt" for kind in ("prose", "code", "dialogue")]


def paths(texts: PathName | Sequence[PathName] | None) -> list[PathName]:
    """It needs no model, so it can refuse before one is loaded."""
    given = [*BUILT_IN] if texts is None else list(texts) if isinstance(texts, list | tuple) else [texts]
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        raise QcandleError(f"{texts!r:.80} is not a path or a list of paths. Give the name of a text file.")
    found = [path for path in given if isinstance(path, str | os.PathLike)]
    for path in found:
        if not os.path.exists(os.path.expanduser(path)):
            raise QcandleError(f"{os.fspath(path):.200} does not exist. Give the path of a text file.")
    return found


def chunk_length(files: Sequence[ModelFile], context: int | None, job: str = "this command") -> int:
    """One that fits all the models. Those that cannot continue a text are refused."""
    for file in files:
        models.refuse_encoder_decoder(file, job, "Plain text gives its decoder nothing to predict.")
    return min(context or chunks.LENGTH, *(models.build(file, context)[1] for file in files))


def read(
    path: PathName, tokenizer: Tokenizer, length: int, most: int | None = None, parse_special: bool = False
) -> Iterator[list[int]]:
    return islice(chunks.cut(chunks.read_tokens(path, tokenizer, parse_special), tokenizer, length, path), most)
