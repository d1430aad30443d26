"""What a calibration has done so far, kept in the cache so that it can go on after a kill.

One file holds the matrices. Another, replaced whole, says how far the work has come, and holds the activations at that
point and the matrices' checksums. If anything is missing or damaged, the work starts again.
"""

import contextlib
import shutil
import sys
import time
import zipfile
from pathlib import Path

import numpy as np

from qcandle.base import atomic, cache
from qcandle.base.report import log
from qcandle.calibration.spool import Spool
from qcandle.converter.writer import WriteError

INTERVAL = 30  # seconds between two saves, at least
_STAGES, _CHECKSUMS = "stages", "checksums"


def _free(folder: Path) -> int:
    return shutil.disk_usage(folder).free


class SavedProgress:
    """`key` covers all that decides the result. If the cache has no room for `size` bytes, they go in `folder`."""

    def __init__(self, key: str, size: int, folder: Path | None) -> None:
        home = cache.folder() / "calibration"
        self._matrices, self._state, self._saved_at = home / f"matrices_{key}", home / f"state_{key}", time.monotonic()
        try:
            self.spool = Spool(home, self._matrices.name)
            self._resumable = self._state.exists() or _free(home) > size
        except (OSError, WriteError):
            self._resumable = False
        if not self._resumable:
            log.warning("%s lacks room or permission, so a calibration that is stopped will start again.", home)
            self.spool = Spool(folder)
            self._unlink()

    def load(self) -> tuple[int, dict[str, np.ndarray]]:
        """The number of stages that are done, and the arrays that were saved after them."""
        if not (self._resumable and self._state.exists()):
            return 0, {}
        with contextlib.suppress(OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile):
            with self._state.open("rb") as file:
                arrays = dict(np.load(file))
            checksums = {(offset, length): value for offset, length, value in arrays.pop(_CHECKSUMS).tolist()}
            if self.spool.holds(checksums):
                self.spool.checksums = checksums
                return int(arrays.pop(_STAGES)), arrays
        log.warning("What an earlier calibration saved is damaged, so this one starts again.")
        return 0, {}

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= INTERVAL

    def save(self, stages: int, arrays: dict[str, np.ndarray]) -> None:
        if not self._resumable:
            return
        checksums = np.array([(*place, value) for place, value in self.spool.checksums.items()], np.int64)
        try:
            with atomic.staged([self._state]) as (partial,), partial.open("wb") as file:
                np.savez(file, **arrays, **{_STAGES: stages, _CHECKSUMS: checksums})  # type: ignore[arg-type]
        except OSError as error:
            log.warning("Cannot save progress in %s: %s. Going on without.", self._state.parent, error.strerror)
            self._resumable = False
        self._saved_at = time.monotonic()

    def remove(self, unless_saved: bool = False) -> None:
        """The matrices must not be read afterwards."""
        if not (unless_saved and self._state.exists()):
            if sys.platform == "win32":  # which removes no open file
                self.spool.close()
            self._unlink()

    def _unlink(self) -> None:
        for path in (self._state, self._matrices):
            with contextlib.suppress(OSError):
                path.unlink()
