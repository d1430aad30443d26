"""A program's memory on the device: weights, buffers, and the table that describes each batch."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.kernels.backend import PAGE, Batch, KVType
from qcandle.kernels.cuda.device import Buffer, Device
from qcandle.kernels.cuda.matrix import load_matrix
from qcandle.kernels.layout import SLAB
from qcandle.program.ops import Activations, Attention, Program

TABLE_ENTRIES = 1 << 19
COLUMNS = ("token", "position", "output row")  # as in common.cuh; each window's page list follows


def padded(width: int) -> int:
    return -(-width // SLAB) * SLAB


def layer_page_bytes(op: Attention, kv_type: KVType) -> int:
    """Two `Cached` structs of attention.cu for each KV head."""
    return 2 * op.k.width // op.head_size * PAGE * -(-op.head_size // 32) * (64 if kv_type == "f16" else 34)


class Shape(NamedTuple):
    """All that a batch's launches depend on."""

    tokens: int
    outputs: int
    one_each: bool  # no two tokens are of one sequence


class Workspace:
    def __init__(self, device: Device, program: Program, kv_type: KVType, max_tokens: int) -> None:
        self.device, self.kv_type, self.max_tokens = device, kv_type, max_tokens
        self.matrices = {tensor: load_matrix(device, tensor) for tensor in program.matrices}
        self.windows, self._plan = program.windows, program.plan_buffers()
        self.table, self.table_stride = device.allocate(8 * TABLE_ENTRIES), len(COLUMNS) + len(self.windows)
        self.page_bytes, self.layer_offsets = dict.fromkeys(self.windows, 0), {}
        for op in program.attentions:
            self.layer_offsets[op] = self.page_bytes[op.window]
            self.page_bytes[op.window] += layer_page_bytes(op, kv_type)
        self._buffers: dict[Hashable, Buffer] = {}

    def memory(self, name: Hashable, size: int) -> Buffer:
        if (name, size) not in self._buffers:
            self._buffers[name, size] = self.device.allocate(size)
        return self._buffers[name, size]

    def rows(self, name: Hashable, width: int, copies: int = 1) -> Buffer:
        return self.memory(name, 4 * self.max_tokens * copies * padded(width))

    def buffer(self, value: Activations) -> Buffer:
        return self.rows(self._plan[value], value.width)

    def vector(self, values: np.ndarray | None) -> Buffer | None:
        """One of the program's arrays, which it keeps alive."""
        if values is None:
            return None
        key = (("vector", id(values)), 4 * padded(len(values)))
        if key not in self._buffers:
            self.device.upload(self.memory(*key).address, np.ascontiguousarray(values, np.float32))
        return self._buffers[key]

    def describe(self, batch: Batch) -> Shape:
        """Uploads the table: a row per token, then the page lists that the rows point to."""
        tokens, outputs = len(batch.tokens), len(batch.output_rows)
        lists, rows = list[int](), []
        for span in batch.spans:
            starts = []
            for window in self.windows:
                starts.append(self.table.address + 8 * (tokens * self.table_stride + len(lists)))
                lists += [page.address if page else 0 for page in span.pages[window]]
            rows += [starts] * len(span.tokens)
        columns = zip(batch.tokens, batch.positions, batch.output_rows + [0] * (tokens - outputs), rows, strict=True)
        table = [entry for *own, starts in columns for entry in (*own, *starts)] + lists
        if len(table) > TABLE_ENTRIES:
            raise QcandleError("The sequences of one step are too long together for the GPU. Run fewer at once.")
        self.device.upload(self.table.address, np.array(table, np.int64))
        return Shape(tokens, outputs, tokens == len(batch.spans))
