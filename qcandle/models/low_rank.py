"""Matrices with a low-rank update (Hu et al., "LoRA", 2021), and how a program applies one without merging it.

    y, u = x @ W.T, x @ A.T       one op, with the A of every layer that reads x stacked into one matrix
    out = y + u @ B.T             a second op, whose epilogue is this sum and whatever the first's would have been

So the layers that share an input cost one more op together, and every backend can run the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qcandle.program import ops
from qcandle.program.graph import Graph
from qcandle.program.node import Node, apply
from qcandle.program.ops import Activations, Dense
from qcandle.quant.formats import F16, F32, Q8_0, BlockFormat, FloatFormat
from qcandle.quant.tensor import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class LowRank(Tensor):
    """Its rows are those of `b @ a`."""

    b: np.ndarray  # float32 [rows, rank]
    a: np.ndarray  # float32 [rank, columns]

    @staticmethod
    def of(b: np.ndarray, a: np.ndarray) -> "LowRank":
        return LowRank(F32, (len(b), a.shape[1]), lambda start, stop: (b[start:stop] @ a).view(np.uint8), b=b, a=a)


@dataclass(frozen=True, eq=False, kw_only=True)
class Adapted(Tensor):
    """Its rows are those of `base + update`, so whatever does not know this class gets the merged matrix."""

    base: Tensor
    update: Tensor

    @staticmethod
    def of(base: Tensor, update: Tensor) -> "Adapted":
        def read(start: int, stop: int) -> np.ndarray:
            return (base.floats(start, stop) + update.floats(start, stop)).view(np.uint8)

        return Adapted(F32, base.shape, read, base.release, base=base, update=update)

    def slice(self, start: int, stop: int) -> Tensor:
        if not isinstance(self.update, LowRank):
            return super().slice(start, stop)
        return Adapted.of(self.base.slice(start, stop), LowRank.of(self.update.b[start:stop], self.update.a))


def _unmerged(tensor: Tensor) -> tuple[Tensor, LowRank | None]:
    if isinstance(tensor, Adapted) and isinstance(tensor.update, LowRank) and tensor.shape == tensor.base.shape:
        return tensor.base, tensor.update
    return tensor, None


def _stacked(updates: Sequence[LowRank]) -> tuple[np.ndarray, list[np.ndarray]]:
    """One A for all, and for each a B with zeros against the others' rows. The parts of a fused matrix share rows."""
    distinct = list({id(update.a): update.a for update in updates}.values())
    a = np.vstack(distinct)
    a = np.pad(a, ((0, -len(a) % Q8_0.block), (0, 0)))
    starts = dict(zip(map(id, distinct), np.cumsum([0, *map(len, distinct)]), strict=False))
    bs = [np.pad(each.b, ((0, 0), (starts[id(each.a)], len(a) - starts[id(each.a)] - len(each.a)))) for each in updates]
    # The values of u share one int8 scale, so the rows of A get one size: that of B, to keep both within F16's range.
    sizes = np.abs(a).max(1)
    common = np.sqrt(max((np.abs(b).max(0) * sizes).max() for b in bs)) or np.float32(1)
    return a / np.where(sizes, sizes, 1)[:, None] * common, [b * (sizes / common) for b in bs]


def _encoded(values: np.ndarray, format: FloatFormat | BlockFormat) -> Dense:
    from qcandle.quant.quantizer import quantize_rows

    return Dense(Tensor.from_bytes(format, values.shape, quantize_rows(values, format)))


class AdaptedGraph(Graph):
    """Records what `Graph` does, unless a matrix is `Adapted`."""

    def __init__(self) -> None:
        super().__init__()
        self._sums: list[Node] = []

    def embed(self, table: Tensor, scale: float = 1.0) -> Node:
        base, update = _unmerged(table)
        rows = super().embed(base, scale)
        if update is None:
            return rows
        u = super().embed(Tensor.from_floats(update.b), scale)
        return rows + self.linear(u, Dense(Tensor.from_floats(update.a.T)))

    def linears(self, x: Node, *layers: Dense) -> list[Node]:
        parts = [_unmerged(layer.weight) for layer in layers]
        updates = {index: update for index, (_, update) in enumerate(parts) if update}
        if not updates:
            return super().linears(x, *layers)
        formats = [parts[index][0].format for index in updates]  # the factors are at least as precise as these
        format = F32 if F32 in formats else Q8_0 if all(each.block % Q8_0.block == 0 for each in formats) else F16
        a, bs = _stacked(list(updates.values()))
        bases = [replace(layer, weight=base) for layer, (base, _) in zip(layers, parts, strict=True)]
        u, *outs = super().linears(x, _encoded(a, format), *bases)
        for index, change in zip(updates, super().linears(u, *(_encoded(b, format) for b in bs)), strict=True):
            outs[index] = apply("add", change, outs[index])  # not `+`, which would record an op at once
            self._sums.append(outs[index])
        return outs

    def _store(self, node: Node) -> Activations:
        while self._sums and len(node.expression()[1]) > ops.MAX_OPERANDS:  # each sum has taken one more
            latest = self._sums.pop()
            latest.stored = latest.value
        return super()._store(node)
