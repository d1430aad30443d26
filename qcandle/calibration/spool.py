"""Quantized tensors that wait on disk, not in memory."""

import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from qcandle.converter.writer import WriteError
from qcandle.quant.formats import Format
from qcandle.quant.tensor import Tensor


class Spool:
    """A file in `folder`. One with a `name` keeps what it held; a nameless one goes when its last tensor does."""

    def __init__(self, folder: Path | None, name: str | None = None) -> None:
        self._folder, self._lock, self._size = folder or Path(tempfile.gettempdir()), threading.Lock(), 0
        self.checksums: dict[tuple[int, int], int] = {}  # of each write, by its offset and length
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if name:
                (self._folder / name).touch()
                self._file: IO[bytes] = (self._folder / name).open("r+b", buffering=0)
            else:
                self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from None
        self.close = weakref.finalize(self, self._file.close)

    def holds(self, checksums: Mapping[tuple[int, int], int]) -> bool:
        return all(zlib.crc32(self._read(*place)) == checksum for place, checksum in checksums.items())

    def reserve(self, format: Format, shape: tuple[int, ...]) -> tuple[Tensor, Callable[[int, np.ndarray], None]]:
        """A tensor, and `write(first row, uint8 rows)` to fill it from any thread."""
        offset, row = self._size, format.row_bytes(shape[-1])

        def read(start: int, stop: int) -> np.ndarray:
            data = self._read(offset + start * row, (stop - start) * row)
            return np.frombuffer(data, np.uint8).reshape(stop - start, row)

        def write(start: int, data: np.ndarray) -> None:
            left = memoryview(data.tobytes())
            self.checksums[offset + start * row, len(left)] = zlib.crc32(left)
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

    def _read(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)

    def _failure(self, error: OSError) -> WriteError:
        return WriteError(f"Cannot write in {self._folder}: {error.strerror}. Make room, or write elsewhere.")
