"""What a listing says of a model."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qcandle.api import resolve
from qcandle.api.preset import Preset
from qcandle.loaders import locate
from qcandle.loaders.model_file import ModelFile


@dataclass(frozen=True)
class Description:
    task: str  # one of `models.TASKS`
    context: int
    reads_images: bool
    quant: str
    parameters: int
    file_bytes: int
    modified: float  # Unix time; 0 if it is in no file
    metadata: dict[str, Any]  # without the arrays, and fit for JSON
    preset: Preset

    @staticmethod
    def of(file: ModelFile, task: str, context: int, reads_images: bool, preset: Preset) -> "Description":
        plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in file.metadata.items()}
        metadata = {
            key: value
            for key, value in plain.items()
            if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
        }
        path, parameters = file.path or Path(file.name), sum(each.rows * each.columns for each in file.tensors.values())
        modified = path.stat().st_mtime if path.exists() else 0
        quant = quant_name(path, file)
        return Description(task, context, reads_images, quant, parameters, file.file_bytes, modified, metadata, preset)


def quant_name(path: Path, file: ModelFile) -> str:
    """The file's name or its header may state a mix. Otherwise it is the type of most of the weights."""
    from qcandle.converter import mixes

    converted = resolve.CONVERTED.fullmatch(path.name)
    named = converted["mix"] if converted else "" if path.is_dir() else locate.split_quant(path.name)[1]
    stated = (
        mix for mix, number in mixes.FILE_TYPES.items() if str(number) == str(file.metadata.get("general.file_type"))
    )
    sizes = Counter[str]()
    for tensor in file.tensors.values():
        sizes[tensor.format.name] += tensor.rows * tensor.columns
    return named or next(stated, None) or max(sizes, key=sizes.__getitem__, default="?")
