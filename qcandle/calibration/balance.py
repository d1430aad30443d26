"""Rescales channels, without changing what the model computes, so that it loses less to rounding.

A few inputs of a matrix can be hundreds of times the rest. They multiply the errors of their columns, and when an
engine rounds inputs to 8 bits they cost their neighbours most of those. Such an input is made smaller where it comes
from, in a norm's weights or a row of the up matrix, and its column larger.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from qcandle.adapters.channel_scales import STEPS, ChannelScales
from qcandle.base import report
from qcandle.calibration.named_program import named_program
from qcandle.calibration.pieces import Piece, Vector
from qcandle.calibration.samples import Sample, spread
from qcandle.calibration.stream import observe
from qcandle.calibration.workers import Workers
from qcandle.converter.mixes import fitting_format
from qcandle.loaders.model_file import ModelFile
from qcandle.program.ops import Linear
from qcandle.program.program import Program
from qcandle.quant.formats import Q8_0

SURVEY = 2048, 128  # tokens in all, and from the start of each sample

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


def _assign(scales: ChannelScales, file: ModelFile, link: _Link, exponents: np.ndarray) -> None:
    scales.columns |= {piece.name: exponents for piece in link.readers}
    for maker in link.makers:
        if len(maker.shape) == 1:
            scales.columns[maker.name] = -exponents
        else:
            rows = scales.rows.setdefault(maker.name, np.zeros(file.tensors[maker.name].rows, int))
            rows[maker.first : maker.first + maker.rows] = -exponents


def neutral(file: ModelFile) -> ChannelScales:
    """Scales of one, for everything that `scales` could rescale."""
    result = ChannelScales()
    for link in _links(named_program(file)[0], file.tensors):
        _assign(result, file, link, np.zeros(link.readers[0].columns, int))
    return result


def scales(file: ModelFile, names: Collection[str], samples: list[Sample], workers: Workers) -> ChannelScales:
    """Of the matrices, only those in `names` may change."""
    (program, _), result = named_program(file), ChannelScales()
    links = {link.readers[0]: link for link in _links(program, names)}

    def visit(pieces: list[Piece], x: np.ndarray) -> None:
        for piece in pieces:
            piece.check(fitting_format(Q8_0, piece.columns))
        if link := links.get(pieces[0]):
            weights = np.mean([_relative(piece.column_power()) for piece in link.readers], 0)
            best = _relative(np.einsum("ij,ij->j", x, x).astype(float)) ** INPUT / weights**COLUMN
            _assign(
                result,
                file,
                link,
                np.rint(STEPS * np.log2(np.nan_to_num(best, nan=1).clip(1 / LIMIT, LIMIT))).astype(int),
            )

    with report.progress("Balancing channels", 1) as advance:
        observe(program, spread(samples, *SURVEY), workers, visit, advance)
    return result
