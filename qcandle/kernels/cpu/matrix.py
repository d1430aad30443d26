"""Repacks a tensor into strips, at its stored width."""

import contextlib
import functools
import itertools
import mmap
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from qcandle.base import system
from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Isa, Machine
from qcandle.jit.vector import I32, Type, Value
from qcandle.kernels.cpu.compact import arrangement
from qcandle.kernels.cpu.panels import combine
from qcandle.kernels.layout import STRIP, Strips, whole_blocks
from qcandle.quant.formats import CompactFormat, HeldFormat, running_form
from qcandle.quant.tensor import Tensor


@Kernel
def repack(
    k: Machine,
    format: HeldFormat,
    /,
    source: Value,
    rows: Value,
    blocks: Value,
    target: Value,
    panel_bytes: Value,
) -> None:
    """The last row also fills the rest of its strip."""
    layout = arrangement(format)
    with k.loop(0, (rows + (STRIP - 1)) // STRIP * STRIP, k.lanes) as first:
        starts = [source + (first + lane).min(rows - 1) * blocks * layout.file_size for lane in range(k.lanes)]
        with k.loop(0, blocks) as block:
            out = target + first % STRIP // k.lanes * panel_bytes
            out += (first // STRIP * blocks + block) * (k.lanes * layout.size)
            lanes = [start + block * layout.file_size for start in starts]

            @functools.cache
            def gather(offset: int, kind: Type = I32) -> Value:
                return k.vector([k.load(lane + offset, kind) for lane in lanes])

            for index, (offset, size) in enumerate(layout.scalars):
                k.store(out + index * k.lanes * size, gather(offset, Type(f"i{8 * size}")))
            for word in range(layout.words):
                k.store(out + k.lanes * (layout.head + 4 * word), combine(layout.repacked(word), gather))


class Matrix(Strips):
    """A tensor's place in memory. Sizes and `data` are of its first panels; the rest are `panel_bytes` apart."""

    def __init__(self, tensor: Tensor, isa: Isa, widen: bool) -> None:
        super().__init__(tensor)
        self.name = tensor.format.name
        self.held = tensor.format if isinstance(tensor.format, CompactFormat) and not widen else self.format
        self._tensor, self._isa, layout = tensor, isa, arrangement(self.held)
        self.blocks = -(-self.columns // layout.block)
        self.strip_bytes = self.blocks * isa.lanes * layout.size
        self.nbytes = -(-self.experts * self.strips * self.strip_bytes // 64) * 64
        self.data, self.panel_bytes = np.empty(0, np.uint8), 0
        self.paged_out = False  # parts of it will often be on disk only

    def view(self, first_rows: Tensor) -> "Matrix":
        view = Matrix(first_rows, self._isa, self.held is self.format)
        view.data, view.panel_bytes = self.data, self.panel_bytes
        return view

    def fill(self, expert: int, start: int, stop: int) -> None:
        first, last = expert * self.rows + start, expert * self.rows + stop
        compact = isinstance(self.held, CompactFormat)
        source = (
            np.ascontiguousarray(self._tensor.read(first, last)) if compact else whole_blocks(self._tensor, first, last)
        )
        target = self.data[(expert * self.strips + start // STRIP) * self.strip_bytes :]
        repack(self._isa, self.held)(source, stop - start, self.blocks, target, self.panel_bytes)
        self._tensor.release(first, last)


def _widens(tensors: list[Tensor], isa: Isa) -> bool:
    """Without byte permutes, compact types decode faster in their wide form. They get it if memory is plentiful."""
    if isa.byte_permutes or not any(isinstance(tensor.format, CompactFormat) for tensor in tensors):
        return False
    size = sum(tensor.rows * running_form(tensor.format).row_bytes(tensor.columns) for tensor in tensors)
    return size <= system.available_memory() // 2


class Matrices:
    """Tensors' places in one run of `nbytes`, in the order in which a step reads them."""

    def __init__(self, tensors: list[Tensor], isa: Isa) -> None:
        self.widened = _widens(tensors, isa)
        self.of, panels = {tensor: Matrix(tensor, isa, self.widened) for tensor in tensors}, STRIP // isa.lanes
        used = sum(matrix.nbytes for matrix in self.of.values())
        self._panel_bytes = -(-used // 4096) * 4096 + 4096 // panels  # staggered over the cache's sets
        self.nbytes = panels * self._panel_bytes

    def place(self, memory: np.ndarray) -> None:
        for matrix in self.of.values():
            matrix.data, memory = memory[: matrix.nbytes], memory[matrix.nbytes :]
            matrix.panel_bytes = self._panel_bytes

    def fill(self, threads: int, interval: int) -> Iterator[float]:
        """Repacks them all. Pauses after about every `interval` bytes, and yields how many they were."""
        jobs = [
            functools.partial(matrix.fill, expert, *slab)
            for tensor, matrix in self.of.items()
            for expert in range(matrix.experts)
            for slab in tensor.slice(0, matrix.rows).slabs(1 << 23, STRIP)
        ]
        step = max(len(jobs) * interval // self.nbytes, 1)
        with ThreadPoolExecutor(threads) as executor:
            for part in (jobs[start : start + step] for start in range(0, len(jobs), step)):
                length = -(-len(part) // (4 * threads))  # long shares, since neighbours would both fault a page in
                shares = (part[start : start + length] for start in range(0, len(part), length))
                list(executor.map(lambda share: [job() for job in share], shares))
                yield self.nbytes * len(part) / len(jobs)


@contextlib.contextmanager
def loading_matrices(tensors: list[Tensor], isa: Isa, threads: int) -> Iterator[dict[Tensor, Matrix]]:
    """In private memory, on huge pages. They have their addresses at once, and their contents on leaving.

    Meanwhile another thread has the system zero the pages, which takes longer than repacking.
    """
    matrices, stop = Matrices(tensors, isa), threading.Event()
    memory = system.allocate(matrices.nbytes)
    matrices.place(memory)

    def touch() -> None:
        for start in itertools.takewhile(lambda _: not stop.is_set(), range(0, len(memory), 8 << 20)):
            memory[start : start + (8 << 20) : mmap.PAGESIZE] = 0

    with ThreadPoolExecutor(1) as executor:
        try:
            executor.submit(touch)
            yield matrices.of
        finally:
            stop.set()
    list(matrices.fill(threads, matrices.nbytes))
