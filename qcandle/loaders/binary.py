"""A memory-mapped file, read with every length checked against the bytes that are left."""

import math
import mmap
import os
import stat
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from qcandle.base import system
from qcandle.base.errors import QcandleError
from qcandle.quant.formats import Format
from qcandle.quant.tensor import Origin, Tensor

# Limits on what a file may declare, each well above real models. docs/files.md lists them.
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 20
MAX_ITEMS = 1 << 24  # strings and nested arrays in a whole file
MAX_STRING = 1 << 28
MAX_NAME = 1 << 16
MAX_NESTING = 8
MAX_DIMENSIONS = 4


def failed_download(start: bytes) -> str | None:
    """The cause and the remedy, if the first bytes are those of an empty file, a Git LFS pointer or a web page."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "is empty. Download it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "is a web page, not the file itself. Download it from its direct link (`resolve/`, not `blob/`)."
    return None


class Reader:
    """Little-endian values from `position` on."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.position = os.fspath(path), 0
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise QcandleError(f"{self.path} is not a regular file. Give the path of a model file.")
            with open(path, "rb") as file:
                if problem := failed_download(file.read(64)):
                    raise QcandleError(f"{self.path} {problem}")
                self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                status = os.fstat(file.fileno())
        except OSError as error:
            raise QcandleError(f"Cannot read {self.path}: {error.strerror}. Check the path and its rights.") from None
        self._file = os.path.abspath(path), status.st_size, (status.st_ino, status.st_size, status.st_mtime_ns)

    @property
    def left(self) -> int:
        return len(self.data) - self.position

    def damaged(self, cause: str) -> QcandleError:
        return QcandleError(f"{self.path} is damaged: {cause}. Download or convert it again.")

    def require(self, stop: int, what: str) -> None:
        if stop > len(self.data):
            raise QcandleError(
                f"{self.path} is cut off or damaged: it has {len(self.data):,} bytes, but {what} needs {stop:,}. "
                "Download it again."
            )

    def limited(self, count: int, limit: int, what: str) -> int:
        if not 0 <= count <= limit:
            raise self.damaged(f"{what} is {count:,}, outside the limits of 0 to {limit:,}")
        return count

    def skip(self, size: int, what: str) -> int:
        """Moves past `size` bytes and returns where they start."""
        start = self.position
        self.require(start + size, what)
        self.position += size
        return start

    def unpack(self, layout: str, what: str) -> tuple[Any, ...]:
        return struct.unpack_from("<" + layout, self.data, self.skip(struct.calcsize("<" + layout), what))

    def sized(self, length: str, limit: int, what: str) -> bytes:
        """Bytes that follow their count, whose `struct` code is `length`."""
        size = self.limited(self.unpack(length, what)[0], limit, f"the length of {what}")
        return self.data[self.skip(size, what) : self.position]

    def array(self, dtype: np.dtype, count: int, what: str) -> np.ndarray:
        return np.frombuffer(self.data, dtype, count, self.skip(count * dtype.itemsize, what)).copy()

    def tensor(self, name: str, format: Format, shape: Sequence[int], offset: int) -> Tensor:
        if min(shape) < 1 or shape[-1] % format.block:
            raise self.damaged(f"tensor {name!r} has the shape {list(shape)}, which {format} cannot have")
        data, row = self.data, format.row_bytes(shape[-1])
        self.require(offset + math.prod(shape[:-1]) * row, f"tensor {name!r}")

        def read(start: int, stop: int) -> np.ndarray:
            rows = np.frombuffer(data, np.uint8, (stop - start) * row, offset + start * row).reshape(stop - start, row)
            if len(shape) == 1:  # vectors are read when a model is built, and would keep their neighbours in memory
                rows = rows.copy()
                release(start, stop)
            return rows

        def release(start: int, stop: int) -> None:
            # Reading one page also maps its neighbours, up to a huge page, whether or not they were released before.
            first, last = offset + start * row, offset + stop * row
            system.release_mapped(data, first - first % system.HUGE_PAGE, last + -last % system.HUGE_PAGE)

        return Tensor(format, tuple(shape), read, release, origin=Origin(*self._file, f"{format.name} at {offset}"))
