"""When each model was last loaded, and which folder a conversion came from. Losing these records loses no model."""

import contextlib
import os
from pathlib import Path

from qcandle.base import cache


def _record(path: Path) -> Path:
    return cache.folder() / "usage" / cache.digest(os.fsencode(path.resolve()))


def note(path: Path, source: Path | None = None) -> None:
    with contextlib.suppress(OSError):
        (record := _record(path)).parent.mkdir(parents=True, exist_ok=True)
        if source and source != source_of(path):
            record.write_bytes(os.fsencode(source))
        record.touch()


def last_use(path: Path) -> float | None:
    with contextlib.suppress(OSError):
        return _record(path).stat().st_mtime
    return None


def source_of(path: Path) -> Path | None:
    with contextlib.suppress(OSError):
        if stored := _record(path).read_bytes():
            return Path(os.fsdecode(stored))
    return None


def forget(path: Path) -> None:
    _record(path).unlink(missing_ok=True)
