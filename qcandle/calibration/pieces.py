"""Tensors that remember their names and places, so that what is learnt about a program's matrix reaches the file."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qcandle.converter.encode import encode
from qcandle.quant.formats import Format
from qcandle.quant.tensor import Tensor

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"


@dataclass(frozen=True, eq=False)
class Piece(Tensor):
    """Rows of a file's tensor that know where they came from: all of it, a part of a fused matrix, or one expert."""

    name: str = ""
    first: int = 0

    def slice(self, start: int, stop: int) -> "Piece":
        rows = super().slice(start, stop)
        return Piece(rows.format, rows.shape, rows.read, rows.release, self.name, self.first + start)

    @staticmethod
    def stack(parts: Sequence[Tensor]) -> "Piece":
        whole, pieces = Tensor.stack(parts), tuple(part for part in parts if isinstance(part, Piece))
        return _Stack(whole.format, whole.shape, whole.read, whole.release, pieces[0].name, parts=pieces)

    def dequantize(self) -> "Vector":
        values = super().dequantize().view(Vector)
        values.source = self
        return values

    def column_power(self) -> np.ndarray:
        """The mean square of each column."""
        slabs = (self.floats(*slab) for slab in self.slabs())
        return np.sum([np.einsum("ij,ij->j", slab, slab) for slab in slabs], 0, float) / self.rows

    def check(self, format: Format) -> None:
        """Lets the plain quantizer refuse the row with the largest value, or with one that is not finite."""
        peaks = np.concatenate([np.abs(self.floats(*slab)).max(1) for slab in self.slabs()])
        row = int(peaks.argmax())
        encode(self.name, self, format).read(row, row + 1)


@dataclass(frozen=True, eq=False)
class _Stack(Piece):
    """The gates, or the up matrices, of experts that store the two as one."""

    parts: tuple[Piece, ...] = ()

    def slice(self, start: int, stop: int) -> Piece:
        expert, first = divmod(start, self.shape[1])
        assert first + stop - start <= self.shape[1]
        return self.parts[expert].slice(first, first + stop - start)


class Vector(np.ndarray):
    """A tensor's values, as a program holds a norm's. What is computed from them has no source."""

    source: Piece | None = None
