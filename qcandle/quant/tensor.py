"""A stored tensor, read a range of rows at a time so that nothing has to hold all of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qcandle.quant import codec
from qcandle.quant.formats import F32, Format


class Origin(NamedTuple):
    """Identifies a tensor's bytes without reading them."""

    path: str
    size: int
    state: tuple[int, ...]  # changes whenever the file does
    part: str  # where in the file, and how it is rearranged


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` is in numpy's order: the last axis is a row, and all the others count rows.

    `read(start, stop)` gives those rows as uint8 [stop - start, row bytes] and may be called from any thread.
    `release(start, stop)` says that they will not be read again soon, so mapped pages can go.
    """

    format: Format
    shape: tuple[int, ...]
    read: Callable[[int, int], np.ndarray] = field(repr=False)
    release: Callable[[int, int], None] = field(default=lambda start, stop: None, repr=False)
    origin: Origin | None = field(default=None, kw_only=True)  # of a tensor whose bytes follow from one file alone

    def derived_origin(self, change: str) -> Origin | None:
        return self.origin and self.origin._replace(part=f"{self.origin.part} {change}")

    @staticmethod
    def from_bytes(format: Format, shape: Sequence[int], data: np.ndarray) -> "Tensor":
        rows = data.reshape(math.prod(shape[:-1]), format.row_bytes(shape[-1]))
        return Tensor(format, tuple(shape), lambda start, stop: rows[start:stop])

    @staticmethod
    def from_floats(values: np.ndarray) -> "Tensor":
        return Tensor.from_bytes(F32, values.shape, np.ascontiguousarray(values, np.float32).view(np.uint8))

    @staticmethod
    def stack(parts: Sequence["Tensor"]) -> "Tensor":
        """Tensors of one format and shape along a new first axis."""
        rows = parts[0].rows

        def pieces(start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
            for index in range(start // rows, -(-stop // rows)):
                yield parts[index], max(start - index * rows, 0), min(stop - index * rows, rows)

        def read(start: int, stop: int) -> np.ndarray:
            return np.concatenate([part.read(first, last) for part, first, last in pieces(start, stop)])

        def release(start: int, stop: int) -> None:
            for part, first, last in pieces(start, stop):
                part.release(first, last)

        known = all(part.origin for part in parts)
        origin = parts[0].derived_origin(f"stacked {[part.origin for part in parts]}") if known else None
        return Tensor(parts[0].format, (len(parts), *parts[0].shape), read, release, origin=origin)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.row_bytes(self.columns)

    def slice(self, start: int, stop: int) -> "Tensor":
        """A range of rows as a matrix."""
        return Tensor(
            self.format,
            (stop - start, self.columns),
            lambda first, last: self.read(start + first, start + last),
            lambda first, last: self.release(start + first, start + last),
            origin=self.derived_origin(f"rows {start}:{stop}"),
        )

    def slabs(self, values: int = 1 << 21, multiple: int = 1) -> Iterator[tuple[int, int]]:
        """Row ranges of about `values` values that cover the tensor; each starts at a multiple of `multiple`."""
        step = max(1, values // (max(self.columns, 1) * multiple)) * multiple
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def floats(self, start: int, stop: int) -> np.ndarray:
        """float32 [stop - start, columns]."""
        return codec.dequantize(self.format, self.read(start, stop))

    def gather(self, rows: list[int]) -> np.ndarray:
        """float32 [rows, columns]. None of the tensor stays in memory."""
        data = np.concatenate([self.read(row, row + 1) for row in rows])
        self.release(min(rows), max(rows) + 1)
        return codec.dequantize(self.format, data)

    def dequantize(self) -> np.ndarray:
        values = np.empty((self.rows, self.columns), np.float32)
        for start, stop in self.slabs():
            values[start:stop] = self.floats(start, stop)
        return values.reshape(self.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class FirstRows(Tensor):
    """The start of a matrix. A backend that holds the `whole` needs no more memory for it."""

    whole: Tensor

    @staticmethod
    def of(whole: Tensor, rows: int) -> "FirstRows":
        return FirstRows(whole.format, (rows, whole.columns), whole.read, whole.release, whole=whole)
