"""The CPU backend: repacked weights, compiled kernels and a thread pool."""

import weakref

import numpy as np

from qcandle.base import system
from qcandle.jit import isa
from qcandle.kernels.backend import Batch
from qcandle.kernels.cpu.blocks import Blocks
from qcandle.kernels.cpu.lowering import lower
from qcandle.kernels.cpu.mapped import map_matrices
from qcandle.kernels.cpu.matrix import Matrix, loading_matrices
from qcandle.kernels.cpu.plan import Plan
from qcandle.kernels.cpu.pool import Pool
from qcandle.kernels.cpu.threads import ThreadChoice
from qcandle.program.ops import Experts, Op
from qcandle.program.program import Program
from qcandle.program.state import KVType, StateLayout
from qcandle.quant.formats import F32
from qcandle.quant.tensor import FirstRows, Tensor

MAX_TOKENS = 256


def uses_words(program: Program, instructions: isa.Isa) -> bool:
    """x86 multiplies int16 twice as fast as float32. An F32 model is a reference, and keeps to numpy's arithmetic."""
    return instructions.family == "x86" and any(matrix.format is not F32 for matrix in program.matrices)


class CpuBackend:
    device = "cpu"

    def __init__(
        self, program: Program, kv_type: KVType = "f16", threads: int | None = None, max_tokens: int = MAX_TOKENS,
        mapped: bool = False, words: bool | None = None, lender: "CpuBackend | None" = None,
    ) -> None:  # fmt: skip
        """The matrices that a `lender` holds are not loaded again."""
        self.isa, self.threads, self.max_tokens = isa.current(), threads or system.default_threads(), max_tokens
        self.timings: dict[tuple[Op, str], float] | None = None  # set it to {} to run and time steps one by one
        words = uses_words(program, self.isa) if words is None else words
        self.program, self.layout = program, StateLayout(program.states, kv_type, words=words)
        self.blocks, self._lookups = Blocks(self.layout), program.lookups
        lent, self.mapped = lender.lend(program) if lender else {}, mapped
        own = [matrix for matrix in program.matrices if matrix not in lent]
        if mapped:
            self._lower(lent | map_matrices(own, self.isa, self.threads))
        else:
            with loading_matrices(own, self.isa, self.threads) as matrices:
                self._lower(lent | matrices)
        self._shape: tuple | None = None
        phases = sum(step.waits and not step.follows for step in self._plan.steps)
        self._choose_threads = ThreadChoice(program, self.layout, self.threads, phases)
        self._pool = Pool(self.isa, self.threads, self._plan.steps, self._plan.scratch)
        self._stop = weakref.finalize(self, self._pool.close)
        self.fillers = [CpuBackend(program.fill, kv_type, threads, max_tokens, mapped, words)] if program.fill else []
        for filler in self.fillers:
            filler.blocks = self.blocks

    def lend(self, program: Program) -> dict[Tensor, Matrix]:
        """The matrices of `program` that this holds, even if it has read their file apart. They outlast `close`."""

        def identity(tensor: Tensor) -> object:
            return (tensor.origin, tensor.shape) if tensor.origin else tensor

        held = {identity(tensor): matrix for tensor, matrix in self.matrices.items()}
        return {tensor: held[identity(tensor)] for tensor in program.matrices if identity(tensor) in held}

    def _lower(self, matrices: dict[Tensor, Matrix]) -> None:
        starts = (matrix for op in self.program.ops for matrix in op.matrices if isinstance(matrix, FirstRows))
        self.matrices: dict[Tensor, Matrix] = matrices | {start: matrices[start.whole].view(start) for start in starts}
        self._plan, self._owners = (
            Plan(self.program, self.matrices, self.layout, self.isa, self.max_tokens, self.threads),
            list[Op](),
        )
        for op in self.program.ops:
            lower(op, self._plan)
            self._owners += [op] * (len(self._plan.steps) - len(self._owners))

    def run(self, batch: Batch, only: Experts | None = None) -> dict[str, np.ndarray]:
        """With `only`, no other op runs. The steps of experts start a phase, and so do not depend on those before."""
        plan, sizes = self._plan, (len(batch.tokens), len(batch.output_rows), len(batch.main_rows))
        plan.indices["token"][: sizes[0]], plan.indices["position"][: sizes[0]] = batch.tokens, batch.positions
        if self._shape != (shape := (sizes, batch.output_rows, batch.main_rows)):  # decoding repeats one
            self._shape, plan.extents[:, 2] = None, sizes
            plan.indices["output"][: sizes[1]], plan.indices["main"][: sizes[2]] = batch.output_rows, batch.main_rows
            self._shape = shape
        for angles in plan.angles.values():
            angles.fill(batch)
        for value, given in batch.supplied(self.program.inputs, self._lookups).items():
            plan.buffer(value)[: sizes[value.selected], : value.width] = given
        for value, row, given in batch.image_rows(self.program):
            plan.buffer(value)[row : row + len(given), : value.width] = given
            plan.indices["token"][row : row + len(given)] = -1
        threads = self._choose_threads(batch)
        counts = [
            count(*sizes) if callable(count) else count.fill(batch, self.blocks.addresses, threads)
            for count in plan.counts.values()
        ]
        if only:
            first = self._owners.index(only)
            self._pool.run(counts, threads, range(first, first + self._owners.count(only)))
        elif self.timings is None:
            self._pool.run(counts, threads)
        else:
            for index, (op, step) in enumerate(zip(self._owners, plan.steps, strict=True)):
                seconds = self._pool.run(counts, threads, index)
                self.timings[op, step.label] = self.timings.get((op, step.label), 0) + seconds
        outputs = self.program.outputs.items()
        return {name: plan.buffer(value)[: sizes[value.selected], : value.width].copy() for name, value in outputs}

    def close(self) -> None:
        self._stop()
        for filler in self.fillers:
            filler.close()
        del self._plan, self._pool, self.blocks, self.program, self._owners, self._lookups, self.matrices
