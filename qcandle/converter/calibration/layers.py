"""Quantizes a model's matrices in the order in which they run.

Two streams go through the model together: the original's, and that of the model as quantized so far. Each matrix is
first moved so that, fed the second, it gives what the original gives on the first. It thus undoes some of the errors
before it. Then it is rounded with error compensation.
"""

import functools
from collections.abc import Callable

import numpy as np

from qcandle import report
from qcandle.converter.calibration.compensation import Factor, compensate
from qcandle.converter.calibration.covariance import FITTING, Covariance
from qcandle.converter.calibration.spool import Spool
from qcandle.converter.calibration.stream import Piece, Stream, cost, named_program
from qcandle.converter.calibration.workers import Workers
from qcandle.converter.encode import encode
from qcandle.converter.plan import Plan
from qcandle.kernels.program import Linear, Op
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import BlockFormat, Format
from qcandle.quant.tensor import Tensor

EMBEDDING = "token_embd.weight"
SLAB = 512  # rows per task


Goal = Callable[[np.ndarray, slice], np.ndarray]
"""From some rows of a matrix, and their place in it, to `outputs.T @ inputs` for the outputs that they should give."""


class _Calibration:
    def __init__(
        self, formats: dict[str, BlockFormat], file: ModelFile, chunks: np.ndarray, workers: Workers, spool: Spool
    ) -> None:
        self.original, self.quantized = Stream(chunks, workers), Stream(chunks, workers)
        self.formats, self.workers = formats, workers
        self.results = {name: spool.reserve(format, file.tensors[name].shape) for name, format in formats.items()}

    def visit(self, op: Op, pieces: list[Piece], x: np.ndarray) -> dict[Tensor, Tensor]:
        if not (pieces := [piece for piece in pieces if piece.name in self.formats]):
            return {}
        for piece in pieces:
            check(piece, self.formats[piece.name])
        goal = None
        if isinstance(op, Linear) and pieces[0].name != EMBEDDING:  # a tied one is also a table, and cannot move
            x, goal = self._goal(op, x)
        covariance = Covariance(x, self.workers)
        sizes, pull = {self.formats[piece.name].group for piece in pieces}, covariance.added(FITTING)
        factors = {size: self.workers.start(Factor, covariance.matrix, size) for size in sizes}
        fit = goal and self.workers.start(Factor, covariance.matrix, min(sizes), covariance.power + pull)

        def work(piece: Piece, rows: slice) -> None:
            format, values = self.formats[piece.name], piece.floats(rows.start, rows.stop)
            factor, (_, write) = factors[format.group].result(), self.results[piece.name]
            if goal and fit:  # least squares, with the caution pulling towards the original weights
                values = fit.result().solve(goal(values, rows) / covariance.scale + values * pull)
            write(piece.first + rows.start, compensate(values, format, factor))
            piece.release(rows.start, rows.stop)

        for piece in pieces:
            self.workers.each(functools.partial(work, piece), piece.rows, SLAB)
        return {piece: self.results[piece.name][0].slice(piece.first, piece.first + piece.rows) for piece in pieces}

    def _goal(self, op: Linear, x: np.ndarray) -> tuple[np.ndarray, Goal]:
        """The inputs to fit to, and the goal."""
        if op.residual is None or op.activation or op.cap or op.gated:
            cross = self.workers.cross(self.original.inputs(op), x)
            return x, lambda values, rows: values @ cross
        # What is added to the residual can make up for the residual's own errors. A norm follows, so an error counts
        # relative to its token's size; unweighted, the few tokens with huge values would decide everything.
        out, bias = self.original.values[op.outs[0]], op.layers[0].bias
        size = np.sqrt(np.einsum("ij,ij->i", out, out))[:, None]
        emphasis = (size.mean() + 1e-30) / (size + 1e-3 * size.mean() + 1e-30)
        weighted = self.workers.rows(lambda part: x[part] * emphasis[part], x.shape)
        wanted = (out - self.quantized.values[op.residual] - (0 if bias is None else bias)) * emphasis
        cross = self.workers.cross(wanted, weighted)
        return weighted, lambda values, rows: cross[rows]


def check(piece: Piece, format: Format) -> None:
    """Lets the plain quantizer refuse the row with the largest value, or with one that is not finite."""
    peaks = np.concatenate([np.abs(piece.floats(*slab)).max(1) for slab in piece.slabs()])
    row = int(peaks.argmax())
    encode(piece.name, piece, format).read(row, row + 1)


def quantize(file: ModelFile, plan: Plan, chunks: np.ndarray, workers: Workers, spool: Spool) -> dict[str, Tensor]:
    """Every matrix that multiplies something and is planned to change to a block type."""
    program, _ = named_program(file)
    names = {matrix.name for op in program.ops if cost(op) for matrix in op.matrices if isinstance(matrix, Piece)}
    formats = {
        name: format
        for name, format in plan.items()
        if name in names and isinstance(format, BlockFormat) and format != file.tensors[name].format
    }
    state = _Calibration(formats, file, chunks, workers, spool)
    with report.progress("Calibrating", sum(map(cost, program.ops))) as advance:
        for op, live in program.live_values():
            last = op is program.ops[-1]
            state.original.run(op, last=last)
            state.quantized.run(op, functools.partial(state.visit, op), last)
            for stream in (state.original, state.quantized):
                stream.keep(live)
            advance(cost(op))
    return {name: tensor for name, (tensor, _) in state.results.items()}
