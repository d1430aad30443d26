"""Quantizes a model's matrices in the order in which they run.

Two streams go through the model together: that of the model as quantized so far, and, for the first of its tokens, the
original's. Each matrix is fitted to what the original gives, and then rounded with error compensation.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from qcandle.adapters.channel_scales import ChannelScales
from qcandle.base import report
from qcandle.calibration import attention, balance
from qcandle.calibration.attention import OutputHessian
from qcandle.calibration.compensation import compensate, compensate_heads
from qcandle.calibration.covariance import Covariance
from qcandle.calibration.fit import Fit
from qcandle.calibration.spool import Spool
from qcandle.calibration.stream import Piece, Stream, cost, named_program
from qcandle.calibration.workers import Workers, runs
from qcandle.converter.encode import encode
from qcandle.converter.plan import Plan
from qcandle.loaders.model_file import ModelFile
from qcandle.program.ops import Activations, Linear, Op
from qcandle.quant.formats import QuantizedFormat
from qcandle.quant.tensor import Tensor

EMBEDDING = "token_embd.weight"
FOLLOWED = 8192  # tokens that also go through the original. A fit learns only the strongest directions, and needs few
SLAB, HEADS = 512, 32  # rows per task, or heads if they are rounded as such


def _residual(op: Linear) -> Activations | None:
    """What the op's one product is added to, if that is all that its epilogue does."""
    (first, *others), epilogue = op.projections, op.projections[0].epilogue
    plain = not others and len(first.layers) == len(epilogue.instructions) == 1 and epilogue.ends_with("add", 1)
    plain = plain and first.layers[0].scale is None
    return first.operands[0] if plain and first.operands and isinstance(first.operands[0], Activations) else None


class _Calibration:
    def __init__(
        self, formats: dict[str, QuantizedFormat], file: ModelFile, chunks: np.ndarray, workers: Workers, spool: Spool
    ) -> None:
        self.program, _ = named_program(file)
        self.original = Stream(self.program, chunks[: FOLLOWED // chunks.shape[1]], workers)
        self.quantized = Stream(self.program, chunks, workers)
        self.formats, self.workers = formats, workers
        self.results = {name: spool.reserve(format, file.tensors[name].shape) for name, format in formats.items()}

    def visit(self, op: Op, pieces: list[Piece], x: np.ndarray) -> dict[Tensor, Tensor]:
        if not (chosen := [piece for piece in pieces if piece.name in self.formats]):
            return {}
        for piece in chosen:
            piece.check(self.formats[piece.name])
        if hessians := attention.measure(op, self.program, self.original, self.workers):
            groups = [([piece], own) for piece, own in zip(pieces, hessians, strict=True) if piece in chosen]
        else:
            groups = [(chosen, OutputHessian())]
        # All are prepared first, so that the long tasks of queries and keys then run side by side.
        tasks = [task for group, own in groups for task in self._tasks(op, group, x, own)]
        for future in [self.workers.start(task) for task in tasks]:
            future.result()
        return {piece: self.results[piece.name][0].slice(piece.first, piece.first + piece.rows) for piece in chosen}

    def _tasks(
        self, op: Op, pieces: list[Piece], x: np.ndarray, hessian: OutputHessian
    ) -> Iterator[Callable[[], None]]:
        fit = None
        if isinstance(op, Linear) and pieces[0].name != EMBEDDING:  # a tied one is also a table, and cannot move
            x, fit = self._fit(op, pieces[0], x, hessian)
        followed = len(self.original)
        covariance = fit.covariance.extended(x[followed:], self.workers) if fit else Covariance.of(x, self.workers)
        sizes = {self.formats[piece.name].group for piece in pieces}
        factors = {size: self.workers.start(covariance.factor, size) for size in sizes}
        descents = {size: covariance.descent(size) for size in sizes if hessian.heads is None}
        head = 0 if hessian.heads is None else hessian.heads.shape[1]

        def work(piece: Piece, rows: slice) -> None:
            format, values = self.formats[piece.name], piece.floats(rows.start, rows.stop)
            values, factor = fit.move(values, rows) if fit else values, factors[format.group].result()
            if hessian.heads is None:
                data = compensate(values, format, factor, descents[format.group])
            else:
                data = compensate_heads(values, format, factor, hessian.heads[rows.start // head : rows.stop // head])
            self.results[piece.name][1](piece.first + rows.start, data)
            piece.release(rows.start, rows.stop)

        for piece in pieces:
            for rows in runs(piece.rows, HEADS * head or SLAB):
                yield functools.partial(work, piece, rows)

    def _fit(self, op: Linear, piece: Piece, x: np.ndarray, hessian: OutputHessian) -> tuple[np.ndarray, Fit]:
        """The inputs, weighted by how much their errors matter, and the fit."""
        workers, followed = self.workers, slice(len(self.original))
        if (added := _residual(op)) is None:
            x = hessian.weigh(x, workers)
            return x, Fit.to_inputs(x[followed], hessian.weigh(self.original.inputs(op), workers), workers)
        # What is added to the residual can make up for the residual's own errors. A few tokens there are hundreds of
        # times the rest. A norm follows, which would make their errors count for as much less, but these tokens are
        # attention sinks. They get the weight in between.
        residual, bias = self.quantized.values[added], op.projections[0].layers[0].bias
        columns = (piece.column_power() * piece.rows).astype(np.float32)
        size = np.sqrt(np.einsum("ij,ij->i", residual, residual) + np.einsum("ij,ij,j->i", x, x, columns))[:, None]
        emphasis = np.sqrt((size.mean() + 1e-30) / (size + 1e-3 * size.mean() + 1e-30))
        weighted = workers.rows(lambda part: x[part] * emphasis[part], x.shape)
        wanted = self.original.values[op.outs[0]] - residual[followed] - (0 if bias is None else bias)
        return weighted, Fit.to_outputs(weighted[followed], wanted * emphasis[followed], workers)


def quantize(
    file: ModelFile, plan: Plan, chunks: np.ndarray, workers: Workers, spool: Spool
) -> tuple[dict[str, Tensor], ChannelScales]:
    """Every matrix that multiplies something and is planned to change to a block type, and the norms before them."""
    program, _ = named_program(file)
    names = {matrix.name for op in program.ops if cost(op) for matrix in op.matrices if isinstance(matrix, Piece)}
    formats = {
        name: format
        for name, format in plan.items()
        if name in names and isinstance(format, QuantizedFormat) and format != file.tensors[name].format
    }
    scales = balance.scales(file, formats, chunks, workers)
    rescaled = scales.rescaled(file)
    state = _Calibration(formats, ModelFile(file.name, file.metadata, file.tensors | rescaled), chunks, workers, spool)
    with report.progress("Calibrating", sum(map(cost, program.ops))) as advance:
        for op, live in state.program.live_values():
            last = op is state.program.ops[-1]
            state.original.run(op, last=last)
            state.quantized.run(op, functools.partial(state.visit, op), last)
            for stream in (state.original, state.quantized):
                stream.keep(live)
            advance(cost(op))
    norms = {name: encode(name, tensor, plan[name]) for name, tensor in rescaled.items() if name not in formats}
    return norms | {name: tensor for name, (tensor, _) in state.results.items()}, scales
