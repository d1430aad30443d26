"""Has a backend run a program one op at a time over all the calibration tokens, so that memory follows one layer."""

import contextlib
import copy
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import numpy as np

from qcandle.base.errors import NonFiniteError, QcandleError
from qcandle.calibration import experts, products
from qcandle.calibration.named_program import NamedProgram, cost
from qcandle.calibration.pieces import Piece
from qcandle.calibration.samples import Sample, spans
from qcandle.calibration.workers import Workers, runs
from qcandle.kernels.backend import run_rows
from qcandle.kernels.cpu import MAX_TOKENS, CpuBackend
from qcandle.kernels.reference import ReferenceBackend
from qcandle.kernels.reference.attention import attention_weights
from qcandle.program import ops
from qcandle.program.ops import Activations, Dense, Linear, Op, Projection
from qcandle.program.program import Program
from qcandle.quant.tensor import Tensor
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence

AnyOp = TypeVar("AnyOp", bound=Op)
Values = Mapping[Activations, np.ndarray]

Visit = Callable[[list[Piece], np.ndarray], Mapping[Tensor, Tensor] | None]
"""Sees matrices and the float32 [tokens, columns] that they all multiply. It may return what to run in their place."""

_TOKENS = 2048  # whose products with a float matrix are held at a time


class Stream:
    """The values that are live at one point of a program, with a row for each token of the samples.

    The CPU backend computes them, and so rounds inputs as it will in use. With `weighs_experts`, a visit to an expert
    sees the tokens that `experts.tokens` chooses and weights, and otherwise those that are routed to it, as they are.
    """

    def __init__(
        self, program: NamedProgram, samples: list[Sample], workers: Workers, weighs_experts: bool = False
    ) -> None:
        self._program, self._samples, self._workers, self._weighs_experts = program, samples, workers, weighs_experts
        self._scores: np.ndarray = np.empty(0)  # of the latest router
        self.values = {
            value: np.concatenate([sample.inputs[name] for sample in self._readers(value)], dtype=np.float32)
            for name, value in program.inputs.items()
        }

    def fork(self) -> "Stream":
        """Arrays are shared, since none is ever changed."""
        other = copy.copy(self)
        other.values = dict(self.values)
        return other

    def spans(self, value: Activations) -> list[slice]:
        """Each sample's rows."""
        return spans(len(sample.tokens) for sample in self._readers(value))

    def inputs(self, op: Linear) -> np.ndarray:
        if op.norm is None:
            return self.values[op.x]
        return self._on_backend(ops.Norm((Activations(op.x.width),), op.x, op.norm), self.values)[0]

    def run(self, op: Op, visit: Visit | None = None, last: bool = False) -> None:
        """Adds the op's outputs to the values. The `last` op is only visited, since logits would be huge."""
        if isinstance(op, Linear) and visit:
            op = _visited(op, visit, self.inputs(op))
        if last:
            return
        if isinstance(op, ops.Route):
            self._scores = self.values[op.scores]
        if isinstance(op, ops.Experts):
            results = [self._experts(op, visit)]
        elif isinstance(op, ops.HeadLinear):
            results = [self._heads(op, visit)]
        elif isinstance(op, ops.Attention) and op.cache.fixed:
            results = [self._cross_attention(op)]
        else:
            results = self._on_sequences(op) if op.needs_every_row or op.states else self._on_rows(op, self.values)
        self.values |= zip(op.outs, results, strict=True)

    def product(self, weight: Tensor, x: np.ndarray) -> np.ndarray:
        linear = _linear(Projection((Dense(weight),)))
        return self._on_rows(linear, {linear.x: x})[0]

    def epilogue(
        self, projection: Projection, terms: list[np.ndarray], tokens: slice, values: Values | None = None
    ) -> np.ndarray:
        """The projection's output for some tokens, from their products with each of its weights."""
        result, *names = (Activations(terms[0].shape[1]) for _ in range(1 + len(terms)))
        op = ops.Elementwise((result,), projection.epilogue, (*names, *projection.operands))
        given = {value: (values or self.values)[value][tokens] for value in op.inputs[len(names) :]}
        for name, y, layer in zip(names, terms, projection.layers, strict=True):
            y = y if layer.scale is None else y * layer.scale
            given[name] = y if layer.bias is None else y + layer.bias
        return self._on_backend(op, given)[0] if projection.epilogue.instructions else given[names[0]]

    def keep(self, live: Collection[Activations]) -> None:
        self.values = {value: rows for value, rows in self.values.items() if value in live}

    def _readers(self, value: Activations) -> list[Sample]:
        return (
            [sample.source or sample for sample in self._samples] if value in self._program.encoded else self._samples
        )

    def _on_backend(self, op: Op, values: Values) -> list[np.ndarray]:
        program = Program.of(op)
        with contextlib.closing(CpuBackend(program, threads=self._workers.threads)) as backend:
            return run_rows(backend, [values[value] for value in program.inputs.values()])

    def _on_rows(self, op: Op, values: Values) -> list[np.ndarray]:
        floats = all(matrix.format.block == 1 and products.suits(matrix.rows, matrix.columns) for matrix in op.matrices)
        if not (floats and isinstance(op, Linear)):
            return self._on_backend(op, values)
        x = self.inputs(op) if op.norm else values[op.x]
        return [self._in_words(x, projection, values) for projection in op.projections]

    def _in_words(self, x: np.ndarray, projection: Projection, values: Values) -> np.ndarray:
        """The backend would multiply float weights as floats, which is slower."""
        weights = [np.asarray(layer.weight.dequantize()) for layer in projection.layers]
        out = np.empty((len(x), len(weights[0])), np.float32)
        for part in runs(len(x), _TOKENS):
            terms = [products.cross(x[part].T, weight.T, self._workers, products.WORDS) for weight in weights]
            out[part] = self.epilogue(projection, terms, part, values)
        return out

    def _on_sequences(self, op: Op) -> list[np.ndarray]:
        """The numpy backend looks up embeddings, since it does so without loading the table."""
        program, samples, places = Program.of(op), self._readers(op.outs[0]), self.spans(op.outs[0])
        length = max(len(sample.tokens) for sample in samples)
        batch = MAX_TOKENS if program.causal else max(MAX_TOKENS, length)
        looked_up = isinstance(op, ops.Embed | ops.Lookup)
        backend = ReferenceBackend(program) if looked_up else CpuBackend(program, "f16", self._workers.threads, batch)
        results = [np.full((places[-1].stop, out.width), np.nan, np.float32) for out in op.outs]
        with contextlib.closing(Engine(program, backend, length)) as engine:
            for sample, rows in zip(samples, places, strict=True):
                inputs = {name: self.values[value][rows] for name, value in program.inputs.items()}
                with contextlib.suppress(NonFiniteError):  # the next matrix's visit names the place
                    (outputs,) = engine.run([Feed(Sequence(), sample.tokens, len(sample.tokens), inputs=inputs)])
                    for result, values in zip(results, outputs.values(), strict=True):
                        result[rows] = values
        return results

    def _cross_attention(self, op: ops.Attention) -> np.ndarray:
        assert op.k and op.v
        q = self.values[op.q].reshape(-1, op.heads, op.cache.key_size)
        k, v = (self.values[x].reshape(-1, op.cache.heads, x.width // op.cache.heads) for x in (op.k, op.v))

        def attend(rows: slice, seen: slice) -> np.ndarray:
            mixed = attention_weights(op, q[rows], k[seen]) @ v[seen].transpose(1, 0, 2)[:, None]
            return mixed.transpose(2, 0, 1, 3).reshape(-1, op.outs[0].width)

        return np.concatenate(self._workers.map(attend, self.spans(op.q), self.spans(op.k)))

    def _heads(self, op: ops.HeadLinear, visit: Visit | None) -> np.ndarray:
        results = []
        for index, x in enumerate(np.hsplit(self.values[op.x], op.weight.shape[0])):
            linear = _linear(Projection((op.head(index),)))
            results += self._on_rows(_visited(linear, visit, x) if visit else linear, {linear.x: x})
        return np.hstack(results)

    def _experts(self, op: ops.Experts, visit: Visit | None) -> np.ndarray:
        """Each expert is two linear ops, which are visited even if no token is routed to it."""
        chosen, weights = self.values[op.chosen], self.values[op.weights]
        out = np.zeros((len(chosen), op.outs[0].width), np.float32)
        least = max(matrix.columns for matrix in op.matrices) if visit and self._weighs_experts else 0
        for expert in range(op.experts):
            rows, shares, routed = experts.tokens(expert, chosen, weights, self._scores, least)
            x, (up, down) = self.values[op.x][rows], op.expert(expert)
            for linear, count in ((_linear(up), len(rows)), (_linear(Projection((down,))), routed)):
                if visit:
                    linear = _visited(linear, visit, x * shares if least else x)
                (x,) = self._on_rows(linear, {linear.x: x[:count]})
            out[rows[:routed]] += shares[:routed] * x
        return out


def _linear(projection: Projection) -> Linear:
    """One head's or expert's product."""
    result, source = map(Activations, projection.layers[0].weight.shape)
    return Linear((result,), source, (projection,))


def with_matrices(op: AnyOp, others: Mapping[Tensor, Tensor]) -> AnyOp:
    return op.substituted(lambda value: others.get(value, value) if isinstance(value, Tensor) else value)


def _visited(op: Linear, visit: Visit, x: np.ndarray) -> Linear:
    """The op with whatever matrices the visit puts in place of its own."""
    pieces = [matrix for matrix in op.matrices if isinstance(matrix, Piece)]
    if not max(-x.min(initial=0), x.max(initial=0)) < 1e15:
        raise QcandleError(
            f"The inputs of {pieces[0].name} are not finite, so the weights before it are damaged. "
            "Download the model again."
        )
    return with_matrices(op, visit(pieces, x) or {})


def observe(
    program: NamedProgram, samples: list[Sample], workers: Workers, visit: Visit, advance: Callable[[float], None],
    weighs_experts: bool = False,
) -> None:  # fmt: skip
    """Runs the whole program. `advance` gets each op's share of the work."""
    stream, total = Stream(program, samples, workers, weighs_experts), sum(map(cost, program.ops))
    for op, live in program.live_values():
        stream.run(op, visit, last=op is program.ops[-1])
        stream.keep(live)
        advance(cost(op) / total)
        for matrix in op.matrices:
            matrix.release(0, matrix.rows)
