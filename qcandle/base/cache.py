"""The cache folder, and small checksummed entries in it. A damaged or unwritable entry only costs time."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from qcandle.base import atomic


def folder() -> Path:
    """May not exist yet. `models/` holds converted models and `repacked/` weights to map; the rest hold entries."""
    if chosen := os.environ.get("QCANDLE_CACHE"):
        return Path(chosen).expanduser()
    if sys.platform == "darwin" and (usual := Path.home() / "Library/Caches/qcandle").is_dir():
        return usual  # release 0.1.0 used it even with XDG_CACHE_HOME set

    import platformdirs

    return platformdirs.user_cache_path("qcandle", appauthor=False, opinion=False)


def digest(*parts: str | bytes) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return state.hexdigest()[:32]


def path_digest(path: Path) -> str:
    """In the name of what is cached from a file, so that it can be found from the file."""
    return digest(os.fsencode(path.resolve()))[:8]


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """The entry `kind/key`, made and stored first if it is absent or damaged."""
    path = folder() / kind / key
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    content = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_bytes(path, hashlib.sha256(content).digest() + content)
    return content
