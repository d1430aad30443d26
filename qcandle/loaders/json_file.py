"""JSON files, however an editor saved them."""

import json
import os
from pathlib import Path
from typing import Any

from qcandle.base.errors import QcandleError
from qcandle.loaders.binary import impostor


def parse_json(content: bytes, name: str) -> dict[str, Any]:
    """An object in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    if problem := impostor(content[:64]):
        raise QcandleError(f"{name} {problem}")
    try:
        value = json.loads(content)
    except UnicodeDecodeError as error:
        raise QcandleError(f"{name} is not UTF-8 text (see byte {error.start:,}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise QcandleError(f"{name} is not valid JSON: {error}. Correct it, or download it again.") from None
    if not isinstance(value, dict):
        raise QcandleError(f"{name} must hold a JSON object, {{...}}. Correct it, or download it again.")
    return value


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return parse_json(Path(path).read_bytes(), os.fspath(path))
    except OSError as error:
        raise QcandleError(f"Cannot read {path}: {error.strerror}. Check that the model is complete.") from None
