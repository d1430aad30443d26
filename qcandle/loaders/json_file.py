"""The JSON files of a checkpoint."""

import io
import os
from pathlib import Path
from typing import Any

from qcandle.base.errors import QcandleError
from qcandle.base.text_files import json_value, read_stream
from qcandle.loaders.binary import failed_download

_REMEDY = "Correct it, or download it again."


def parse_json(content: bytes, name: str) -> dict[str, Any]:
    if problem := failed_download(content[:64]):
        raise QcandleError(f"{name} {problem}")
    value = json_value(read_stream(io.BytesIO(content), name), name, _REMEDY)
    if not isinstance(value, dict):
        raise QcandleError(f"{name} must hold a JSON object, {{...}}. {_REMEDY}")
    return value


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return parse_json(Path(path).read_bytes(), os.fspath(path))
    except OSError as error:
        raise QcandleError(f"Cannot read {path}: {error.strerror}. Check that the model is complete.") from None
