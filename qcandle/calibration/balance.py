"""Rescales channels, without changing what the model computes, so that it loses less to rounding.

A few inputs of a matrix can be hundreds of times the rest. They multiply the errors of their columns, and when an
engine rounds inputs to 8 bits they cost their neighbours most of those. Such an input is made smaller where it comes
from, in a norm's weights or a row of the up matrix, and its column larger.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from qcandle.base import report
from qcandle.calibration.stream import Piece, Vector, named_program, observe
from qcandle.calibration.workers import Workers
from qcandle.converter.mixes import fitting_format
from qcandle.loaders.model_file import ModelFile
from qcandle.program.ops import Linear
from qcandle.program.program import Program
from qcandle.quant.formats import F32, Q8_0
from qcandle.quant.tensor import Tensor

SURVEY = 16, 128  # chunks, and tokens from the start of each

# Exponents of an input's power and of its column's. More would be best if a group's step followed its root mean square,
# but it follows the largest weight.
INPUT, COLUMN = 0.14, 0.25
LIMIT = 16


@dataclass(frozen=True)
class _Link:
    """Matrices that share an input, and the rows or the vectors that make it."""

    readers: list[Piece]
    makers: list[Piece]


def _links(program: Program, names: Collection[str]) -> Iterator[_Link]:
    """The output's norm is left alone, since it also gives the model's embeddings."""
    readers = Counter(value for op in program.ops for value in op.inputs)
    linears = [op for op in program.ops[:-1] if isinstance(op, Linear)]
    gated = {  # the outputs that are proportional to their up matrix's rows
        out: each.layers[1]
        for op in linears
        for out, each in zip(op.outs, op.projections, strict=True)
        if len(each.layers) == 2 and each.epilogue.ends_with("multiply", 1)
    }
    for op in linears:
        pieces = [matrix for matrix in op.matrices if isinstance(matrix, Piece) and matrix.name in names]
        if len(pieces) < len(op.matrices):
            continue
        if op.norm:
            vectors = [vector for vector in (op.norm.weight, op.norm.bias) if vector is not None]
            makers = [vector.source for vector in vectors if isinstance(vector, Vector) and vector.source]
            if len(makers) == len(vectors):
                yield _Link(pieces, makers)
        elif op.x in gated and readers[op.x] == 1:
            up = gated[op.x]
            if up.bias is None and isinstance(up.weight, Piece) and up.weight.name in names:
                yield _Link(pieces, [up.weight])


def _relative(power: np.ndarray) -> np.ndarray:
    return power / (np.median(power) + 1e-6 * power.mean() + 1e-60) + 0.05


def _scaled(tensor: Tensor, rows: np.ndarray, columns: np.ndarray) -> Tensor:
    def read(start: int, stop: int) -> np.ndarray:
        values = tensor.floats(start, stop) * columns
        values *= rows[start:stop, None]
        return values.view(np.uint8)

    return Tensor(F32, tensor.shape, read, tensor.release)


def rescaled(file: ModelFile, names: Collection[str], chunks: np.ndarray, workers: Workers) -> dict[str, Tensor]:
    """The tensors that change, in float32. Of the matrices, only those in `names` may."""
    program, _ = named_program(file)
    links = {link.readers[0]: link for link in _links(program, names)}
    rows: dict[str, np.ndarray] = {}
    columns: dict[str, np.ndarray] = {}

    def factors(name: str) -> tuple[np.ndarray, np.ndarray]:
        tensor = file.tensors[name]
        ones = np.ones(tensor.rows, np.float32), np.ones(tensor.columns, np.float32)
        return rows.setdefault(name, ones[0]), columns.setdefault(name, ones[1])

    def visit(pieces: list[Piece], x: np.ndarray) -> None:
        for piece in pieces:
            piece.check(fitting_format(Q8_0, piece.columns))
        if link := links.get(pieces[0]):
            weights = np.mean([_relative(piece.column_power()) for piece in link.readers], 0)
            scales = _relative(np.einsum("ij,ij->j", x, x).astype(float)) ** INPUT / weights**COLUMN
            scales = scales.clip(1 / LIMIT, LIMIT).astype(np.float32)
            for name in {piece.name for piece in link.readers}:
                factors(name)[1][:] = scales
            for maker in link.makers:
                by_row, by_column = factors(maker.name)
                (by_row[maker.first : maker.first + maker.rows] if len(maker.shape) > 1 else by_column)[:] = 1 / scales

    with report.progress("Balancing channels", 1) as advance:
        sample = chunks[:: max(1, len(chunks) // SURVEY[0])][: SURVEY[0], : SURVEY[1]]
        observe(program, sample, workers, visit, advance)
    return {name: _scaled(file.tensors[name], rows[name], columns[name]) for name in rows}
