"""A program's buffers on the CPU, and the list of native steps that runs over them."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from qcandle.base import system
from qcandle.jit.compiler import Compiled
from qcandle.jit.isa import Isa
from qcandle.kernels.cpu import linear
from qcandle.kernels.cpu.blocks import Arena
from qcandle.kernels.cpu.matrix import Matrix
from qcandle.kernels.cpu.rows import row_stride
from qcandle.kernels.cpu.schedule import Step
from qcandle.kernels.cpu.tables import Angles, Table, Tables, integers
from qcandle.kernels.layout import STRIP
from qcandle.program import ops
from qcandle.program.ops import Activations, Op, Operand, Rope
from qcandle.program.program import Program
from qcandle.program.state import StateLayout
from qcandle.quant.tensor import Tensor

Count = Callable[[int, int, int], int]
"""A step's number of tasks, from the batch's numbers of tokens, outputs and main outputs."""


def _overwrites(op: Op) -> bool:
    """Whether its kernel may write over an input. A norm writes whole vectors, past the end of a ragged head."""
    if isinstance(op, ops.Norm):
        return len(op.norm.weight) % STRIP == 0
    return isinstance(op, ops.Elementwise | ops.Convolution | ops.DecayingAverage)


class Plan:
    def __init__(
        self, program: Program, matrices: dict[Tensor, Matrix], layout: StateLayout, isa: Isa, max_tokens: int,
        threads: int,
    ) -> None:  # fmt: skip
        self.threads = threads
        self.matrices, self.layout, self.isa, self.max_tokens = matrices, layout, isa, max_tokens
        self._numbers, self._held = program.plan_buffers(_overwrites), list[Any]()
        self._constants, self._row_step = Arena(), -1
        self._shared: dict[Hashable, np.ndarray] = {}
        self._buffers: dict[int, np.ndarray] = {}
        self.steps: list[Step] = []
        self.scratch = linear.scratch_size(max_tokens)  # bytes for each thread
        # What the backend fills in for each batch. `extents` is the one group of a dense layer, for each value
        # of `Activations.selected`.
        self.indices = {name: integers(max_tokens) for name in ("token", "position", "output", "main")}
        self.extents = integers(3, 3)
        self.angles: dict[tuple[Rope, int], Angles] = {}  # for all the tokens, or the selected ones
        self.counts: dict[Hashable, Count | Tables] = {}

    def reserve_scratch(self, size: int) -> None:
        self.scratch = max(self.scratch, size)

    def memory(self, name: Hashable, size: int) -> np.ndarray:
        """Bytes that all the steps which ask for this name and size share."""
        if (name, size) not in self._shared:
            self._shared[name, size] = system.allocate(size)
        return self._shared[name, size]

    def rows(self, name: Hashable, count: int, width: int) -> np.ndarray:
        self.reserve_scratch(2 * row_stride(width))
        return self.memory(name, (count + 1) * row_stride(width)).view(np.float32).reshape(count + 1, -1)

    def buffer(self, value: Activations) -> np.ndarray:
        """float32 [max tokens, padded width]"""
        if (number := self._numbers[value]) not in self._buffers:
            self._buffers[number] = self.rows(number, self.max_tokens, value.width)
        return self._buffers[number]

    def vectors(self, values: np.ndarray | None, length: int) -> np.ndarray:
        """float32 [vectors, padded length]. None gives one of zeros."""
        if values is None:
            return self.memory("zeros", row_stride(length)).view(np.float32)[None]
        count = values.size // length
        padded = self._constants.take(count * row_stride(length)).view(np.float32).reshape(count, -1)
        padded[:, :length] = values.reshape(-1, length)
        self._held.append(padded)
        return padded

    def integers(self, values: Any) -> np.ndarray:
        """An int64 table that never changes. These and the vectors lie in the order of their steps."""
        values = np.asarray(values, np.int64)
        table = self._constants.take(values.nbytes).view(np.int64).reshape(values.shape)
        table[:] = values
        return table

    def operands(self, operands: tuple[Operand, ...]) -> np.ndarray:
        """int64 [operand](address, bytes from one row to the next). A vector that all rows share has a stride of 0."""
        table = [
            (self.buffer(each).ctypes.data, row_stride(each.width))
            if isinstance(each, Activations)
            else (self.vectors(each, each.size).ctypes.data, 0)
            for each in operands
        ]
        return self.integers(table)

    def count(self, key: Hashable, count: Count | Tables) -> int:
        """The number by which steps refer to a count. The first that is given for a key is kept."""
        self.counts.setdefault(key, count)
        return list(self.counts).index(key)

    def per_row(self, value: Activations, times: int = 1, at_most: int = 1 << 30) -> int:
        """Counts `times` tasks for each row of `value`."""
        selected = value.selected
        return self.count((selected, times, at_most), lambda *sizes: min(sizes[selected] * times, at_most))

    def rows_of(self, table: Table) -> int:
        """Counts a task for each row of one of the tables that `tables` has given."""
        return self.count(table, lambda *sizes: len(table))

    def tables(self, kind: Callable[..., Tables], *settings: Hashable) -> tuple[Any, int]:
        """The tables of this kind and settings, and the number of their count."""
        key = (kind, *settings)
        number = self.count(key, self.counts.get(key) or kind(self.max_tokens, *settings))
        return self.counts[key], number

    def step(
        self, label: str, kernel: Compiled, count: int, factor: int = 1, waits: bool = True, /, **arguments: Any
    ) -> None:
        arguments = {name: self.buffer(a) if isinstance(a, Activations) else a for name, a in arguments.items()}
        self._held.append(arguments)
        self.steps.append(Step(label, kernel, self.integers(kernel.table(**arguments)), count, factor, waits))

    def row_step(
        self, label: str, kernel: Compiled, count: int, factor: int = 1, waits: bool = True, /, **arguments: Any
    ) -> None:
        """Task `i` reads and writes only row `i`, so one thread takes a row through a run of such steps."""
        last = self.steps[-1] if self.steps and self._row_step == len(self.steps) - 1 else None
        self._row_step = len(self.steps)
        self.step(label, kernel, count, factor, waits, **arguments)
        self.steps[-1].follows = bool(last and (last.count, last.factor) == (count, factor) and (waits or last.follows))
