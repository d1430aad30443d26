"""The cache folder, and small checksummed entries in it. A damaged or read-only cache only costs time."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from qcandle.base import atomic, system


def folder() -> Path:
    """May not exist yet. `models/` holds converted models; every other subfolder holds entries."""
    return Path(os.environ.get("QCANDLE_CACHE") or system.user_cache_folder() / "qcandle").expanduser()


def digest(*parts: str | bytes) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return state.hexdigest()[:32]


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
