"""The CPU backend: repacked weights, compiled kernels and a thread pool."""

import weakref
from typing import NamedTuple

import numpy as np

from qcandle.base import report, system
from qcandle.base.errors import QcandleError
from qcandle.jit import isa
from qcandle.kernels.backend import Batch, KVType, Span
from qcandle.kernels.cpu.lowering import Lowering
from qcandle.kernels.cpu.matrix import load_matrices
from qcandle.kernels.cpu.pool import Pool
from qcandle.kernels.cpu.tables import AttentionTables
from qcandle.program.ops import Op, Program

_ARENA = 8 << 20
"""Small cache pages are cut from runs of this size, to sit in huge pages. A run is freed with the last of its pages,
so each window has its own."""


class Page(NamedTuple):
    memory: np.ndarray
    address: int


class CpuBackend:
    device = "cpu"

    def __init__(
        self, program: Program, kv_type: KVType = "f16", threads: int | None = None, max_tokens: int = 256
    ) -> None:
        self.isa, self.threads, self.max_tokens = isa.current(), threads or system.default_threads(), max_tokens
        self.timings: dict[tuple[Op, str], float] | None = None  # set it to {} to run and time steps one by one
        self._program = program
        self._plan = Lowering(
            program, load_matrices(program.matrices, self.isa, self.threads), self.isa, max_tokens, kv_type
        )
        self._pool = Pool(self.isa, self.threads, self._plan.steps, self._plan.scratch)
        self._stop = weakref.finalize(self, self._pool.close)
        self._arenas = dict.fromkeys(program.windows, np.empty(0, np.uint8))
        kv_heads = min((op.k.width // op.head_size for op in program.attentions), default=1)
        self._enough_items = -(-4 * self.threads // kv_heads) if self.threads > 1 else 0

    def new_page(self, window: int | None, copy: Page | None = None) -> Page:
        size = self._plan.page_bytes[window]
        if len(arena := self._arenas[window]) < size:
            needed = size * max(1, _ARENA // size)
            if needed > (free := system.available_memory()):
                raise QcandleError(
                    f"The KV cache needs {report.size(needed)} more but only {report.size(free)} of memory is free. "
                    "Close other programs, lower --context, or use --kv-type q8_0."
                )
            arena = system.allocate(needed)
        memory, self._arenas[window] = arena[:size], arena[size:]
        if copy:
            memory[:] = copy.memory
        return Page(memory, memory.ctypes.data)

    def run(self, batch: Batch) -> np.ndarray:
        plan, sizes = self._plan, (len(batch.tokens), len(batch.output_rows))
        source, result = self._program.source, self._program.result
        for name, values in (("token", batch.tokens), ("position", batch.positions), ("output", batch.output_rows)):
            plan.indices[name][: len(values)] = values
        plan.extents[:, 2] = sizes
        for rope, angles in plan.angles.items():
            angles[: sizes[0]] = rope.table(plan.indices["position"][: sizes[0]])
        if source:
            plan.buffer(source)[: sizes[0], : source.width] = batch.source
        counts = [
            count.fill(batch, self._enough_items) if isinstance(count, AttentionTables) else count(*sizes)
            for count in plan.counts.values()
        ]
        if self.timings is None:
            self._pool.run(counts)
        else:
            for index, (op, step) in enumerate(zip(plan.owners, plan.steps, strict=True)):
                self.timings[op, step.label] = self.timings.get((op, step.label), 0) + self._pool.run(counts, index)
        return plan.buffer(result)[: sizes[result.selected], : result.width].copy()

    def apply(self, source: np.ndarray) -> np.ndarray:
        """The result for any number of rows, of a program that has a source and no attention."""
        result = np.empty((len(source), self._program.result.width), np.float32)
        for start in range(0, len(source), self.max_tokens):
            rows = source[start : start + self.max_tokens]
            result[start : start + len(rows)] = self.run(Batch([Span([0] * len(rows), 0, 0, {})], rows))
        return result

    def close(self) -> None:
        self._stop()
        del self._plan, self._pool, self._arenas
