"""Quantized tensors that wait on disk, not in memory."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

from qcandle.calibration.workers import Workers
from qcandle.converter.writer import SLAB, WriteError
from qcandle.quant.formats import Format
from qcandle.quant.tensor import Tensor


class Spool:
    """A nameless temporary file in `folder`. It goes when its last tensor does, or with the process."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._lock, self._size = folder or Path(tempfile.gettempdir()), threading.Lock(), 0
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from None
        weakref.finalize(self, self._file.close)

    def reserve(self, format: Format, shape: tuple[int, ...]) -> tuple[Tensor, Callable[[int, np.ndarray], None]]:
        """A tensor, and `write(first row, uint8 rows)` to fill it from any thread."""
        offset, row = self._size, format.row_bytes(shape[-1])

        def read(start: int, stop: int) -> np.ndarray:
            with self._lock:
                self._file.seek(offset + start * row)
                return np.frombuffer(self._file.read((stop - start) * row), np.uint8).reshape(stop - start, row)

        def write(start: int, data: np.ndarray) -> None:
            left = memoryview(data.tobytes())
            try:
                with self._lock:
                    self._file.seek(offset + start * row)
                    while left:
                        left = left[self._file.write(left) :]
            except OSError as error:
                raise self._failure(error) from None

        tensor = Tensor(format, shape, read)
        self._size += tensor.nbytes
        return tensor, write

    def keep(self, source: Tensor, workers: Workers) -> Tensor:
        tensor, write = self.reserve(source.format, source.shape)

        def copy(rows: slice) -> None:
            write(rows.start, source.read(rows.start, rows.stop))
            source.release(rows.start, rows.stop)

        workers.each(copy, source.rows, max(1, SLAB // source.columns))
        return tensor

    def _failure(self, error: OSError) -> WriteError:
        return WriteError(f"Cannot write in {self._folder}: {error.strerror}. Make room, or write elsewhere.")
