"""Quantizes a model's matrices in the order in which they run.

Several streams go through the model, a stage at a time: for the first of the tokens the original's, and for each mix
that of the model as quantized so far. Each matrix is fitted to what the original gives, and then rounded with error
compensation. In a mix of few bits, its rows' gains are then tuned.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from qcandle.base import report
from qcandle.base.report import log
from qcandle.calibration import attention, products, row_gains
from qcandle.calibration.attention import OutputHessian
from qcandle.calibration.compensation import compensate, compensate_heads
from qcandle.calibration.covariance import Covariance
from qcandle.calibration.fit import Fit, Move
from qcandle.calibration.named_program import NamedProgram, Stage, cost, named_program
from qcandle.calibration.pieces import EMBEDDING, Piece
from qcandle.calibration.progress import SavedProgress
from qcandle.calibration.samples import Sample, batches
from qcandle.calibration.spool import Spool
from qcandle.calibration.stream import Stream
from qcandle.calibration.workers import Workers, runs
from qcandle.converter.plan import Plan
from qcandle.loaders.model_file import ModelFile, bits_per_weight
from qcandle.program.ops import Activations, Linear, Op
from qcandle.quant import codec
from qcandle.quant.formats import QuantizedFormat
from qcandle.quant.tensor import Tensor

FOLLOWED = 8192  # tokens that also go through the original. A fit learns only the strongest directions, and needs few
SLAB, HEADS = 512, 32  # rows per task, or heads if they are rounded as such

Formats = dict[str, QuantizedFormat]


def _residual(op: Linear) -> Activations | None:
    """What the op's one product is added to, if that is all that its epilogue does."""
    (first, *others), epilogue = op.projections, op.projections[0].epilogue
    plain = not others and len(first.layers) == len(epilogue.instructions) == 1 and epilogue.ends_with("add", 1)
    plain = plain and first.layers[0].scale is None
    return first.operands[0] if plain and first.operands and isinstance(first.operands[0], Activations) else None


class _Original:
    """It runs a stage ahead of the mixes, and keeps what they all need."""

    def __init__(self, program: NamedProgram, samples: list[Sample], workers: Workers) -> None:
        self.stream = Stream(program, next(batches(samples, FOLLOWED)), workers)
        self.hessians: dict[Op, list[OutputHessian] | None] = {}
        self._program, self._workers = program, workers

    def run(self, stage: Stage) -> None:
        read = {value for op, _ in stage if isinstance(op, Linear) for value in op.inputs}
        self.hessians = {}
        for op, live in stage:
            self.stream.run(op, last=op is self._program.ops[-1])
            self.hessians[op] = attention.measure(op, self._program, self.stream, self._workers)
            self.stream.keep({*live, *read})


class _Mix:
    def __init__(
        self, formats: Formats, file: ModelFile, stream: Stream, original: _Original, workers: Workers, spool: Spool
    ) -> None:
        self.formats, self.stream, self.original, self.workers = formats, stream, original, workers
        self.results = {name: spool.reserve(format, file.tensors[name].shape) for name, format in formats.items()}
        self.coarse = bits_per_weight([tensor for tensor, _ in self.results.values()]) < row_gains.MOST_BITS

    def visit(self, op: Op, pieces: list[Piece], x: np.ndarray) -> dict[Tensor, Tensor]:
        if not (chosen := [piece for piece in pieces if piece.name in self.formats]):
            return {}
        for piece in chosen:
            piece.check(self.formats[piece.name])
        if hessians := self.original.hessians[op]:
            groups = [([piece], own) for piece, own in zip(pieces, hessians, strict=True) if piece in chosen]
        else:
            groups = [(chosen, OutputHessian())]
        # All are prepared first, so that the long tasks of queries and keys then run side by side.
        tasks = [task for group, own in groups for task in self._tasks(op, group, x, own)]
        self.workers.map(lambda task: task(), tasks)
        rounded: dict[Tensor, Tensor] = {
            piece: self.results[piece.name][0].slice(piece.first, piece.first + piece.rows) for piece in chosen
        }
        if self.coarse and isinstance(op, Linear) and not hessians:
            self._tune_gains(op, rounded, x)
        return rounded

    def _tune_gains(self, op: Linear, rounded: dict[Tensor, Tensor], x: np.ndarray) -> None:
        """Of the projections that have an epilogue, and whose outputs the original has kept."""
        for out, projection in zip(op.outs, op.projections, strict=True):
            pieces = [w for layer in projection.layers if isinstance(w := layer.weight, Piece) and w in rounded]
            weights, expected = [rounded[piece] for piece in pieces], self.original.stream.values.get(out)
            scalable = sum(codec.can_scale_rows(weight.format) for weight in weights) == len(projection.layers)
            if expected is None or not (scalable and projection.epilogue.instructions):
                continue
            tuned = row_gains.tune(projection, weights, x, expected, self.stream)
            for piece, weight, gains in zip(pieces, weights, tuned, strict=True):
                for rows in runs(piece.rows, SLAB):  # as they were written, so that their checksums are replaced
                    data = codec.scale_rows(weight.format, weight.read(rows.start, rows.stop), gains[rows])
                    self.results[piece.name][1](piece.first + rows.start, data)

    def _tasks(
        self, op: Op, pieces: list[Piece], x: np.ndarray, hessian: OutputHessian
    ) -> Iterator[Callable[[], None]]:
        move: Move | None = None
        if not isinstance(op, Linear) or pieces[0].name == EMBEDDING:  # a tied one is also a table, and cannot move
            covariance = Covariance.of(x, self.workers)
        elif added := _residual(op):
            covariance, move = self._fit_to_residual(op, pieces[0], x, added)
        else:
            covariance, move = self._fit(op, sum(piece.rows for piece in pieces), x, hessian)
        sizes = {self.formats[piece.name].group for piece in pieces}
        factors = {size: self.workers.start(covariance.factor, size) for size in sizes}
        descents = {size: covariance.descent(size) for size in sizes if hessian.heads is None}
        head = 0 if hessian.heads is None else hessian.heads.shape[1]

        def work(piece: Piece, rows: slice) -> None:
            format, values = self.formats[piece.name], piece.floats(rows.start, rows.stop)
            values, factor = move(values, rows) if move else values, factors[format.group].result()
            if hessian.heads is None:
                data = compensate(values, format, factor, descents[format.group])
            else:
                data = compensate_heads(values, format, factor, hessian.heads[rows.start // head : rows.stop // head])
            self.results[piece.name][1](piece.first + rows.start, data)

        for piece in pieces:
            for rows in runs(piece.rows, HEADS * head or SLAB):
                yield functools.partial(work, piece, rows)

    def _fit(self, op: Linear, rows: int, x: np.ndarray, hessian: OutputHessian) -> tuple[Covariance, Move]:
        """Inputs are weighted by how much their errors matter."""
        x, original = (hessian.weigh(each, self.workers) for each in (x, self.original.stream.inputs(op)))
        fit = Fit(x[: len(original)], self.workers)
        return fit.covariance.extended(x[len(original) :], self.workers), fit.to_inputs(original, rows)

    def _fit_to_residual(self, op: Linear, piece: Piece, x: np.ndarray, added: Activations) -> tuple[Covariance, Move]:
        """What is added to the residual can make up for the residual's own errors.

        A few tokens there are hundreds of times the rest. A norm follows, which would make their errors count for as
        much less, but these tokens are attention sinks. They get the weight in between.
        """
        workers, original, residual = self.workers, self.original.stream, self.stream.values[added]
        columns, count = (piece.column_power() * piece.rows).astype(np.float32), len(original.values[added])
        size = np.sqrt(np.einsum("ij,ij->i", residual, residual) + np.einsum("ij,ij,j->i", x, x, columns))[:, None]
        emphasis = np.sqrt((size.mean() + 1e-30) / (size + 1e-3 * size.mean() + 1e-30))
        misses = products.cross((original.inputs(op) - x[:count]).T, np.asarray(piece.dequantize()).T, workers)
        misses += original.values[added] - residual[:count]
        fit = Fit(x[:count] * emphasis[:count], workers)
        return fit.covariance.extended(x[count:], workers, emphasis[count:]), fit.to_outputs(misses * emphasis[:count])


def formats(file: ModelFile, plan: Plan) -> Formats:
    """Of every matrix that multiplies something, and is planned to change to a block type."""
    program, _ = named_program(file)
    names = {matrix.name for op in program.ops if cost(op) for matrix in op.matrices if isinstance(matrix, Piece)}
    return {
        name: format
        for name, format in plan.items()
        if name in names and isinstance(format, QuantizedFormat) and format != file.tensors[name].format
    }


def quantize(
    file: ModelFile, choices: list[Formats], samples: list[Sample], workers: Workers, saved: SavedProgress
) -> list[dict[str, Tensor]]:
    """The matrices of each choice of formats. None depends on the other choices, or on where the work was resumed."""
    program, _ = named_program(file)
    original, start = _Original(program, samples, workers), Stream(program, samples, workers, weighs_experts=True)
    mixes = [_Mix(each, file, start.fork(), original, workers, saved.spool) for each in choices]
    streams = [original.stream, *(mix.stream for mix in mixes)]
    stages, (done, arrays) = list(program.stages()), saved.load()

    def carried(stage: Stage) -> Iterator[tuple[str, Stream, Activations]]:
        for number, stream in enumerate(streams):
            yield from ((f"{number}-{place}", stream, value) for place, value in enumerate(stage[-1][1]))

    if done:
        log.info("Resuming an earlier calibration, after %d of its %d stages.", done, len(stages))
        for name, stream, value in carried(stages[done - 1]) if done < len(stages) else ():
            stream.values[value] = arrays.pop(name)
    with report.progress(
        "Calibrating", len(mixes) * sum(cost(op) for each in stages[done:] for op, _ in each)
    ) as advance:
        for count, stage in enumerate(stages[done:], done + 1):
            original.run(stage)
            for mix in mixes:
                for op, live in stage:
                    mix.stream.run(op, functools.partial(mix.visit, op), last=op is program.ops[-1])
                    mix.stream.keep(live)
                    advance(cost(op))
            original.stream.keep(stage[-1][1])
            for matrix in (matrix for op, _ in stage for matrix in op.matrices):
                matrix.release(0, matrix.rows)
            if count == len(stages):
                saved.save(count, {})
            elif saved.due:
                saved.save(count, {name: stream.values[value] for name, stream, value in carried(stage)})
    return [{name: tensor for name, (tensor, _) in mix.results.items()} for mix in mixes]
