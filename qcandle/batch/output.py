"""The output file, which is also the only record of progress: its rows are in the order of the input's lines."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from qcandle.base.errors import QcandleError
from qcandle.batch.rows import Line, is_error

if sys.platform != "win32":
    import fcntl


class Output:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self.rows = self.errors = 0

    def resume(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines that have no row yet. A row that a kill has cut short is removed; nothing else is."""
        if not self._path.is_file():  # a pipe or a terminal
            return lines
        with self._path.open("rb") as earlier:
            while earlier.peek(1):
                line, place = next(lines, None), earlier.tell()
                if line is None:
                    raise self._unrelated("it has more rows than the input has requests")
                start = earlier.read(len(line.row_start))
                if not line.row_start.startswith(start):
                    same_line = start.rpartition(b"_")[0] == line.row_start.rpartition(b"_")[0]
                    changed = "is from another model, or other sampling or template flags"
                    raise self._unrelated(
                        f"row {self.rows + 1} " + (changed if same_line else f"does not answer line {line.number}")
                    )
                if not (rest := earlier.readline()).endswith(b"\n"):
                    self._file.truncate(place)
                    return itertools.chain([line], lines)
                self._count(rest)
        return lines

    def write(self, row: bytes) -> None:
        self._file.write(row)
        self._file.flush()
        self._count(row)

    def _count(self, row: bytes) -> None:
        self.rows, self.errors = self.rows + 1, self.errors + is_error(row)

    def _unrelated(self, reason: str) -> QcandleError:
        return QcandleError(
            f"{self._path} exists, and is not the output of this batch: {reason}. Choose another -o, or remove it."
        )


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[Output]:
    """For appending, by one process at a time."""
    if not path.parent.is_dir() or path.is_dir():
        raise QcandleError(f"Cannot write {path}. Give -o a file in a folder that exists.")
    with path.open("ab") as file:
        if sys.platform != "win32" and path.is_file():
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise QcandleError(f"Another batch is writing {path}. Wait for it, or choose another -o.") from None
            except OSError:  # a file system with no locks
                pass
        yield Output(path, file)
