"""Runs a program one op at a time over all the calibration tokens, so that memory follows one layer."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from qcandle import models
from qcandle.base.errors import QcandleError
from qcandle.calibration.workers import Workers, runs
from qcandle.converter.encode import encode
from qcandle.kernels.backend import Batch, Span
from qcandle.kernels.cpu import CpuBackend
from qcandle.kernels.reference import ops
from qcandle.loaders.model_file import ModelFile
from qcandle.program.ops import Activations, Attention, Dense, Experts, Linear, Op, Program
from qcandle.quant.formats import Format
from qcandle.quant.tensor import Tensor

_QUERIES = 64  # per block of attention, which skips the keys after it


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
        raise QcandleError(f"{file.name} has a tensor for each expert, as early files do. Use the original weights.")
    return program, context


def cost(op: Op) -> int:
    """For progress bars. The output matrix is never multiplied, and counts as no more than a wide layer."""
    matrices = op.matrices if isinstance(op, Linear | Experts) else ()
    return sum(min(matrix.rows, 16 * matrix.columns) * matrix.columns for matrix in matrices)


def working_bytes(program: Program, tokens: int) -> int:
    """Roughly the most that calibration holds: copies of the widest input and its covariance, and some weights."""
    widest = max(matrix.columns for matrix in program.matrices)
    weights = max(sum(m.shape[-2] * m.columns for m in op.matrices) for op in program.ops[:-1] if cost(op))
    return 4 * (5 * tokens * widest + 4 * widest**2 + weights)


class Stream:
    """The values that are live at one point of a program, for token ids [chunks, length]."""

    def __init__(self, chunks: np.ndarray, workers: Workers) -> None:
        self.values: dict[Activations, np.ndarray] = {}
        self._tokens, self.length, self._workers = chunks.ravel(), chunks.shape[1], workers

    def __len__(self) -> int:
        return len(self._tokens)

    def inputs(self, op: Linear) -> np.ndarray:
        x, norm = self.values[op.x], op.norm
        return x if norm is None else self._workers.rows(lambda part: ops.normalize(x[part], norm), x.shape)

    def run(self, op: Op, visit: Visit | None = None, last: bool = False) -> None:
        """Adds the op's outputs to the values. The `last` op is only visited, since logits would be huge."""
        if isinstance(op, Linear):
            others = self._visit(visit, list(op.matrices), self.inputs(op)) if visit else {}
            layers = tuple(replace(layer, weight=others.get(layer.weight, layer.weight)) for layer in op.layers)
            for index, out in enumerate(() if last else op.outs):
                part = replace(op, outs=(out,), layers=layers if op.gated else layers[index : index + 1])
                self.values[out] = self._linear(part, self.values[op.x])
                if op.residual:
                    self.values[out] += self.values[op.residual]
        elif isinstance(op, Experts):
            self.values[op.outs[0]] = self._experts(op, visit)
        else:
            shape = len(self), op.outs[0].width
            self.values[op.outs[0]] = self._workers.rows(lambda chunk: self._on_chunk(op, chunk), shape, self.length)

    def keep(self, live: list[Activations]) -> None:
        self.values = {value: self.values[value] for value in live}

    def _on_chunk(self, op: Op, chunk: slice) -> np.ndarray:
        values = {value: self.values[value][chunk] for value in op.inputs.values()}
        if isinstance(op, Attention):
            return attend(op, values[op.q], values[op.k], values[op.v])
        return ops.run(op, values, Batch([Span(self._tokens[chunk].tolist(), 0, self.length, {})]))[0]

    def _linear(self, op: Linear, x: np.ndarray) -> np.ndarray:
        """Its one output, before any residual. The CPU backend runs it, and rounds inputs as it will in use."""
        source = Activations(x.shape[1])
        program = Program((replace(op, outs=(Activations(op.outs[0].width),), x=source, residual=None),), source)
        with contextlib.closing(CpuBackend(program, threads=self._workers.threads)) as backend:
            return backend.apply(x)

    @staticmethod
    def _visit(visit: Visit, matrices: list[Tensor], x: np.ndarray) -> Mapping[Tensor, Tensor]:
        pieces = [matrix for matrix in matrices if isinstance(matrix, Piece)]
        if not max(-x.min(initial=0), x.max(initial=0)) < 1e15:
            raise QcandleError(
                f"The inputs of {pieces[0].name} are not finite, so the weights before it are damaged. "
                "Download the model again."
            )
        return visit(pieces, x) or {}

    def _experts(self, op: Experts, visit: Visit | None) -> np.ndarray:
        """Each expert is visited with the tokens that are routed to it, which may be none."""
        ready: dict[tuple[Tensor, int | None], Tensor] = {}
        unseen = set(range(op.scores.width))

        def prepare(matrices: tuple[Tensor, ...], expert: int, x: np.ndarray) -> None:
            pieces = [matrix.slice(expert * matrix.shape[1], (expert + 1) * matrix.shape[1]) for matrix in matrices]
            others = self._visit(visit, pieces, x) if visit else {}
            for matrix, piece in zip(matrices, pieces, strict=True):
                ready[matrix, expert] = others.get(piece, piece)

        def multiply(x: np.ndarray, matrix: Tensor, expert: int | None) -> np.ndarray:
            assert expert is not None
            unseen.discard(expert)
            if (matrix, expert) not in ready:
                prepare((op.down,) if matrix is op.down else (op.gate, op.up), expert, x)
            weights = ready.pop((matrix, expert))
            return self._linear(
                Linear((Activations(weights.rows),), Activations(weights.columns), (Dense(weights),)), x
            )

        out = ops.experts(op, self.values[op.x], self.values[op.scores], multiply)
        for expert in sorted(unseen):
            for matrices in ((op.gate, op.up), (op.down,)):
                prepare(matrices, expert, np.empty((0, matrices[0].columns), np.float32))
        return out


def query_blocks(length: int) -> list[tuple[slice, slice]]:
    """Runs of a chunk's queries, each with the keys that it can see."""
    return [(block, slice(block.stop)) for block in runs(length, _QUERIES)]


def attend(op: Attention, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Of one chunk, from an empty context."""
    positions = np.arange(len(q))
    q, k = ops.rotate(q, op, positions), ops.rotate(k, op, positions)
    v = v.reshape(k.shape)
    return np.concatenate([ops.attend(op, q[block], k[seen], v[seen]) for block, seen in query_blocks(len(q))])


def observe(program: Program, stream: Stream, visit: Visit, advance: Callable[[float], None]) -> None:
    """Runs the whole program. `advance` gets each op's share of the work."""
    total = sum(map(cost, program.ops))
    for op, live in program.live_values():
        stream.run(op, visit, last=op is program.ops[-1])
        stream.keep(live)
        advance(cost(op) / total)
