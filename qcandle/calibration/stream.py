"""Has a backend run a program one op at a time over all the calibration tokens, so that memory follows one layer."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from qcandle import models
from qcandle.base.errors import NonFiniteError, QcandleError
from qcandle.calibration.workers import Workers, runs
from qcandle.converter.encode import encode
from qcandle.kernels.backend import run_rows
from qcandle.kernels.cpu import CpuBackend
from qcandle.kernels.reference import ReferenceBackend
from qcandle.loaders.model_file import ModelFile
from qcandle.program.ops import Activations, Embed, Experts, HeadLinear, Linear, Lookup, Norm, Op, Projection
from qcandle.program.program import Program
from qcandle.quant.formats import Format
from qcandle.quant.tensor import Tensor
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence


@dataclass(frozen=True, eq=False)
class Piece(Tensor):
    """Rows of a file's tensor that know where they came from: all of it, a part of a fused matrix, or one expert."""

    name: str = ""
    first: int = 0

    def slice(self, start: int, stop: int) -> "Piece":
        rows = super().slice(start, stop)
        return Piece(rows.format, rows.shape, rows.read, rows.release, self.name, self.first + start)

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


class Vector(np.ndarray):
    """A tensor's values, as a program holds a norm's. What is computed from them has no source."""

    source: Piece | None = None


Visit = Callable[[list[Piece], np.ndarray], Mapping[Tensor, Tensor] | None]
"""Sees matrices and the float32 [tokens, columns] that they all multiply. It may return what to run in their place."""


def named_program(file: ModelFile) -> tuple[Program, int]:
    """The program, with pieces for matrices and `Vector`s for norms, and its context."""
    tensors: dict[str, Tensor] = {
        name: Piece(tensor.format, tensor.shape, tensor.read, tensor.release, name)
        for name, tensor in file.tensors.items()
    }
    program, context = models.build(ModelFile(file.name, file.metadata, tensors))
    if not all(isinstance(matrix, Piece) for matrix in program.matrices):
        raise QcandleError(f"{file.name} arranges its matrices as only early files do. Use the original weights.")
    return program, context


def cost(op: Op) -> int:
    """For progress bars. The output matrix is never multiplied, and counts as no more than a wide layer."""
    matrices = op.matrices if isinstance(op, Linear | HeadLinear | Experts) else ()
    return sum(min(matrix.rows, 16 * matrix.columns) * matrix.columns for matrix in matrices)


def working_bytes(program: Program, tokens: int) -> int:
    """Roughly the most that calibration holds: copies of the widest input and its covariance, and some weights."""
    widest = max(matrix.columns for matrix in program.matrices)
    weights = max(sum(m.shape[-2] * m.columns for m in op.matrices) for op in program.ops[:-1] if cost(op))
    return 4 * (5 * tokens * widest + 4 * widest**2 + weights)


class Stream:
    """The values that are live at one point of a program, for token ids [chunks, length].

    The CPU backend computes them, and so rounds inputs as it will in use.
    """

    def __init__(self, program: Program, chunks: np.ndarray, workers: Workers) -> None:
        self.values: dict[Activations, np.ndarray] = {}
        self._chunks, self.length, self._workers = chunks, chunks.shape[1], workers
        first = {state: op for op in reversed(program.ops) for state in op.states}
        # An op that reads another's state runs after that one again, whose inputs therefore stay.
        self._writers = {op: first[state] for op in program.ops for state in op.states if first[state] is not op}

    def __len__(self) -> int:
        return self._chunks.size

    def inputs(self, op: Linear) -> np.ndarray:
        if op.norm is None:
            return self.values[op.x]
        return self._on_rows(Norm((Activations(op.x.width, op.x.selected),), op.x, op.norm), self.values)[0]

    def run(self, op: Op, visit: Visit | None = None, last: bool = False) -> None:
        """Adds the op's outputs to the values. The `last` op is only visited, since logits would be huge."""
        if isinstance(op, Linear) and visit:
            op = self._visited(op, visit, self.inputs(op))
        if last:
            return
        if isinstance(op, Experts):
            results = [self._experts(op, visit)]
        elif isinstance(op, HeadLinear):
            heads = enumerate(np.hsplit(self.values[op.x], op.weight.shape[0]))
            results = [np.hstack([self._part(Projection((op.head(index),)), x, visit) for index, x in heads])]
        else:
            results = self._on_sequences(op) if op.needs_every_row or op.states else self._on_rows(op, self.values)
        self.values |= zip(op.outs, results, strict=True)

    def keep(self, live: list[Activations]) -> None:
        kept = {*live, *(value for op in self._writers.values() for value in op.inputs)}
        self.values = {value: rows for value, rows in self.values.items() if value in kept}

    def _on_rows(self, op: Op, values: Mapping[Activations, np.ndarray]) -> list[np.ndarray]:
        program = Program.of(op)
        with contextlib.closing(CpuBackend(program, threads=self._workers.threads)) as backend:
            return run_rows(backend, [values[value] for value in program.inputs.values()])

    def _on_sequences(self, op: Op) -> list[np.ndarray]:
        """The numpy backend looks up embeddings, since it does so without loading the table."""
        program = Program.of(*filter(None, [self._writers.pop(op, None), op]))
        looked_up = isinstance(op, Embed | Lookup)
        backend = ReferenceBackend(program) if looked_up else CpuBackend(program, "f16", self._workers.threads)
        results = [np.full((len(self), out.width), np.nan, np.float32) for out in op.outs]
        with contextlib.closing(Engine(program, backend, self.length)) as engine:
            for chunk, rows in zip(self._chunks.tolist(), runs(len(self), self.length), strict=True):
                inputs = {name: self.values[value][rows] for name, value in program.inputs.items()}
                with contextlib.suppress(NonFiniteError):  # the next matrix's visit names the place
                    (outputs,) = engine.run([Feed(Sequence(), chunk, len(chunk), inputs=inputs)])
                    for result, values in zip(results, outputs.values(), strict=True):
                        result[rows] = values
        return results

    @staticmethod
    def _visited(op: Linear, visit: Visit, x: np.ndarray) -> Linear:
        """The op with whatever matrices the visit puts in place of its own."""
        pieces = [matrix for matrix in op.matrices if isinstance(matrix, Piece)]
        if not max(-x.min(initial=0), x.max(initial=0)) < 1e15:
            raise QcandleError(
                f"The inputs of {pieces[0].name} are not finite, so the weights before it are damaged. "
                "Download the model again."
            )
        others = visit(pieces, x) or {}
        return op.substituted(lambda value: others.get(value, value) if isinstance(value, Tensor) else value)

    def _part(self, projection: Projection, x: np.ndarray, visit: Visit | None) -> np.ndarray:
        """One head's or expert's product, as a linear op."""
        result, source = map(Activations, projection.layers[0].weight.shape)
        linear = Linear((result,), source, (projection,))
        return self._on_rows(self._visited(linear, visit, x) if visit else linear, {source: x})[0]

    def _experts(self, op: Experts, visit: Visit | None) -> np.ndarray:
        """Each expert is two linear ops, which are visited with the tokens that are routed to it, even if none are."""
        out = np.zeros((len(self), op.outs[0].width), np.float32)
        for expert in range(op.experts):
            rows, ranks = np.nonzero(self.values[op.chosen] == expert)
            x, (up, down) = self.values[op.x][rows], op.expert(expert)
            for projection in (up, Projection((down,))):
                x = self._part(projection, x, visit)
            out[rows] += self.values[op.weights][rows, ranks, None] * x
        return out


def observe(
    program: Program, chunks: np.ndarray, workers: Workers, visit: Visit, advance: Callable[[float], None]
) -> None:
    """Runs the whole program. `advance` gets each op's share of the work."""
    stream, total = Stream(program, chunks, workers), sum(map(cost, program.ops))
    for op, live in program.live_values():
        stream.run(op, visit, last=op is program.ops[-1])
        stream.keep(live)
        advance(cost(op) / total)
