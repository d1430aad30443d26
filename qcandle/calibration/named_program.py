"""A model as one list of ops, each of which can run on its own, with matrices that know their names."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from qcandle import models
from qcandle.base.errors import QcandleError
from qcandle.calibration.pieces import Piece
from qcandle.loaders.model_file import ModelFile
from qcandle.program.ops import Activations, Attention, Experts, HeadLinear, Linear, Op, Route, Select
from qcandle.program.program import ENCODED, Program
from qcandle.program.state import State
from qcandle.quant.tensor import Tensor

Stage = list[tuple[Op, list[Activations]]]
"""Ops, each with the values that are still needed once it has run."""


@dataclass(frozen=True, eq=False)
class NamedProgram(Program):
    """An encoder comes before its decoder. Every token gets an output, and every attention its own keys and values."""

    encoded: frozenset[Activations] = frozenset()  # the values that have a row for each position of a sample's source

    def stages(self) -> Iterator[Stage]:
        """A layer's attention, its feed-forward network, and so on. Little but the residual lives between two."""
        routing = {value for op in self.ops if isinstance(op, Route) for value in op.outs}
        stage, carried = Stage(), len(self.inputs)
        for (op, live), following in zip(self.live_values(), (*self.ops[1:], None), strict=True):
            stage.append((op, live))
            if not following or following.layer != op.layer or (len(live) <= carried and routing.isdisjoint(live)):
                yield stage
                stage, carried = [], len(live)


class _Joiner:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.renamed: dict[Activations, Activations] = {}
        self._writers: dict[State, Attention] = {}

    def value(self, value: Any) -> Any:
        if not isinstance(value, Activations):
            return value
        return self.renamed.setdefault(value, Activations(value.width) if value.selected else value)

    def add(self, op: Op) -> None:
        if isinstance(op, Select):
            self.renamed[op.outs[0]] = self.value(op.x)
            return
        op = op.substituted(self.value)
        if isinstance(op, Attention) and op.k:
            self._writers[op.cache] = op
        elif isinstance(op, Attention):
            op = replace(op, k=self._writers[op.cache].k, v=self._writers[op.cache].v)
        self.ops += [op] if op.outs else []


def named_program(file: ModelFile) -> tuple[NamedProgram, int]:
    """With pieces for matrices and `Vector`s for norms; and its context."""
    tensors: dict[str, Tensor] = {
        name: Piece(tensor.format, tensor.shape, tensor.read, tensor.release, name)
        for name, tensor in file.tensors.items()
    }
    named, joiner = ModelFile(file.name, file.metadata, tensors), _Joiner()
    main, context = models.build(named, program=models.identify(file).programs[0])
    inputs, fill, encoded = dict(main.inputs), list[Op](), set[Activations]()
    if main.fill:
        encoder, fill = models.build(named, program="encoder")[0], list(main.fill.ops)
        for op in encoder.ops:
            joiner.add(op)
        joiner.renamed[main.fill.inputs[ENCODED]] = joiner.value(encoder.result)
        inputs |= encoder.inputs
        encoded = {*encoder.inputs.values(), *(value for op in (*joiner.ops, *fill) for value in op.outs)}
    for op in main.ops:
        while fill and fill[0].layer <= op.layer and isinstance(op, Attention) and op.cache.fixed:
            joiner.add(fill.pop(0))
        joiner.add(op)
    outputs = {next(iter(main.outputs)): joiner.value(main.result)}
    program = NamedProgram(tuple(joiner.ops), outputs, inputs, encoded=frozenset(encoded))
    if not all(isinstance(matrix, Piece) for matrix in program.matrices):
        raise QcandleError(f"{file.name} arranges its matrices as only early files do. Use the original weights.")
    return program, context


def cost(op: Op) -> int:
    """For progress bars. The output matrix is never multiplied, and counts as no more than a wide layer."""
    matrices = op.matrices if isinstance(op, Linear | HeadLinear | Experts) else ()
    return sum(min(matrix.rows, 16 * matrix.columns) * matrix.columns for matrix in matrices)
