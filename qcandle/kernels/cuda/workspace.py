"""A program's memory on the device: weights, buffers, and the table that describes each batch."""

import itertools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.kernels.backend import Batch
from qcandle.kernels.cuda.blocks import Blocks
from qcandle.kernels.cuda.device import Buffer, Device
from qcandle.kernels.cuda.matrix import load_matrix
from qcandle.kernels.layout import SLAB, STRIP
from qcandle.program.ops import Activations
from qcandle.program.program import Program
from qcandle.program.state import KVType, StateLayout

TABLE_ENTRIES = 1 << 19
COLUMNS = (
    "token", "position", "output row", "horizon", "time", "row", "column", "span start", "span end", "encoded",
    "source", "target",
)  # fmt: skip
"""As in common.cuh. The address of each paged group's list of pages follows."""


def padded(width: int) -> int:
    return -(-width // SLAB) * SLAB


def state_layout(program: Program, kv_type: KVType) -> StateLayout:
    return StateLayout(program.states, kv_type, padding=32)  # a head is spread over the lanes of a warp


class Shape(NamedTuple):
    """All that a batch's launches depend on."""

    tokens: int
    outputs: int
    one_each: bool  # no two tokens are of one sequence


class Workspace:
    def __init__(self, device: Device, program: Program, kv_type: KVType, max_tokens: int) -> None:
        self.device, self.layout, self.max_tokens = device, state_layout(program, kv_type), max_tokens
        self.matrices = {tensor: load_matrix(device, tensor) for tensor in program.matrices}
        self.groups, self._plan = [group for group in self.layout.block_bytes if group.paged], program.plan_buffers()
        self.table, self.table_stride = device.allocate(8 * TABLE_ENTRIES), len(COLUMNS) + len(self.groups)
        self.blocks = Blocks(device, self.layout)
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
        """One of the program's arrays, which it keeps alive. The rows of a table are padded to whole strips."""
        if values is None:
            return None
        missing = -values.shape[-1] % STRIP
        key = (("vector", id(values)), 4 * padded(values.size // values.shape[-1] * (values.shape[-1] + missing)))
        if key not in self._buffers:
            rows = np.pad(np.asarray(values, np.float32).reshape(-1, values.shape[-1]), ((0, 0), (0, missing)))
            self.device.upload(self.memory(*key).address, np.ascontiguousarray(rows))
        return self._buffers[key]

    def describe(self, batch: Batch, images: list[tuple[Activations, int, np.ndarray]]) -> Shape:
        """Uploads the table: a row per token, then the page lists that the rows point to."""
        tokens, outputs = len(batch.tokens), len(batch.output_rows)
        lists, rows, buffers = list[int](), [], self.blocks.buffers
        for span in batch.spans:
            starts = []
            for group in self.groups:
                starts.append(self.table.address + 8 * (tokens * self.table_stride + len(lists)))
                lists += [buffers[block].address for block in span.pages[group]]
            states = [buffers[block].address for block in span.states] or [0] * (len(span.tokens) + 1)
            rows += [(span.start, span.end, span.encoded, *pair, *starts) for pair in itertools.pairwise(states)]
        ids, horizons = batch.tokens.copy(), [horizon for span in batch.spans for horizon in span.horizons()]
        for _, row, given in images:
            ids[row : row + len(given)] = [-1] * len(given)
        coordinates = np.broadcast_to(batch.rope_positions().T, (3, tokens)).tolist()
        wanted = batch.output_rows + [0] * (tokens - outputs)
        columns = zip(ids, batch.positions, wanted, horizons, *coordinates, rows, strict=True)
        table = [entry for *own, rest in columns for entry in (*own, *rest)] + lists
        if len(table) > TABLE_ENTRIES:
            raise QcandleError("The sequences of one step are too long together for the GPU. Run fewer at once.")
        self.device.upload(self.table.address, np.array(table, np.int64))
        return Shape(tokens, outputs, tokens == len(batch.spans))
