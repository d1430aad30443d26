"""Repacks a tensor into strips, at its stored width."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from qcandle import system
from qcandle.jit.compiler import Kernel
from qcandle.jit.isa import Isa, Machine
from qcandle.jit.vector import I32, Type, Value
from qcandle.kernels.cpu.panels import combine
from qcandle.kernels.layout import STRIP, layout_of, whole_blocks
from qcandle.quant.formats import BlockFormat, FloatFormat, running_form
from qcandle.quant.tensor import Tensor


@Kernel
def repack(
    k: Machine, format: FloatFormat | BlockFormat, /, source: Value, rows: Value, blocks: Value, target: Value
) -> None:
    """The last row also fills the rest of its strip."""
    layout = layout_of(format)
    with k.loop(0, (rows + (STRIP - 1)) // STRIP * STRIP, k.lanes) as first:
        starts = [source + (first + lane).min(rows - 1) * blocks * layout.file_size for lane in range(k.lanes)]
        with k.loop(0, blocks) as block:
            out, row = target + (first // STRIP * blocks + block) * (STRIP * layout.size), first % STRIP
            lanes = [start + block * layout.file_size for start in starts]

            @functools.cache
            def gather(offset: int, kind: Type = I32) -> Value:
                return k.vector([k.load(lane + offset, kind) for lane in lanes])

            for index, (offset, size) in enumerate(layout.scalars):
                k.store(out + (row + index * STRIP) * size, gather(offset, Type(f"i{8 * size}")))
            for word in range(layout.words):
                k.store(out + row * 4 + STRIP * (layout.head + 4 * word), combine(layout.repacked(word), gather))


class Matrix:
    """A tensor's place in memory: [expert][strip][block]."""

    def __init__(self, tensor: Tensor) -> None:
        self.format = running_form(tensor.format)
        self.layout = layout_of(self.format)
        self.rows, self.experts = tensor.shape[-2], tensor.rows // tensor.shape[-2]
        self.strips, self.blocks = -(-self.rows // STRIP), -(-tensor.columns // self.layout.block)
        self.strip_bytes = self.blocks * STRIP * self.layout.size
        self.nbytes = self.experts * self.strips * self.strip_bytes
        self.data = np.empty(0, np.uint8)

    def fill(self, tensor: Tensor, isa: Isa, expert: int, start: int, stop: int) -> None:
        first, last = expert * self.rows + start, expert * self.rows + stop
        target = self.data[(expert * self.strips + start // STRIP) * self.strip_bytes :]
        repack(isa, self.format)(whole_blocks(tensor, first, last), stop - start, self.blocks, target)
        tensor.release(first, last)


def load_matrices(tensors: list[Tensor], isa: Isa, threads: int) -> dict[Tensor, Matrix]:
    """All in one run of huge pages, in the order in which a step reads them."""
    matrices = {tensor: Matrix(tensor) for tensor in tensors}
    memory = system.allocate(sum(-(-matrix.nbytes // 64) * 64 for matrix in matrices.values()) + 64)
    jobs = []
    for tensor, matrix in matrices.items():
        matrix.data, memory = memory[: matrix.nbytes], memory[-(-matrix.nbytes // 64) * 64 :]
        slabs = list(tensor.slice(0, matrix.rows).slabs(1 << 23, STRIP))
        jobs += [functools.partial(matrix.fill, tensor, isa, e, *slab) for e in range(matrix.experts) for slab in slabs]
    shares = [jobs[start : start + 8] for start in range(0, len(jobs), 8)]  # neighbours would fault the same page
    with ThreadPoolExecutor(threads) as executor:
        list(executor.map(lambda share: [job() for job in share], shares))
    return matrices
