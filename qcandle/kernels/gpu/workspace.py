"""A program's memory on the device: weights, buffers, and the table that describes each batch."""

import abc
import itertools
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.kernels.backend import Batch, BlockStorage
from qcandle.kernels.gpu.device import Buffer, Gpu, Launch
from qcandle.kernels.gpu.matrix import Matrix
from qcandle.kernels.gpu.source import KernelSource
from qcandle.kernels.layout import SLAB, STRIP, layout_of, whole_blocks
from qcandle.program.ops import Activations, Experts
from qcandle.program.program import Program
from qcandle.program.state import KVType, State, StateLayout
from qcandle.quant.tensor import Tensor

_UPLOAD_VALUES = 1 << 25
TABLE_ENTRIES = 1 << 19
COLUMNS = (
    "token", "position", "output row", "horizon", "time", "row", "column", "span start", "span end", "encoded",
    "source", "target",
)  # fmt: skip
"""As in each backend's common source. The address of each paged group's list of pages follows."""


def padded(width: int) -> int:
    return -(-width // SLAB) * SLAB


def state_layout(program: Program, kv_type: KVType) -> StateLayout:
    return StateLayout(program.states, kv_type, padding=32)  # a head is spread over the lanes of a warp


def activation_widths(program: Program) -> list[int]:
    """The values in a token's row of each buffer: those that the program plans, and those of its experts."""
    widths = list({number: value.width for value, number in program.plan_buffers().items()}.values())
    experts = (op for op in program.ops if isinstance(op, Experts))
    return widths + list({op.used * (op.outs[0].width + op.down.weight.columns) for op in experts})


class Blocks(BlockStorage, Protocol):
    def address(self, block: int) -> int:
        """What the table holds for it. That of `NO_BLOCK` is 0."""

    def locate(self, state: State) -> Any:
        """The argument by which a kernel finds this state, given the address of a block."""


class Shape(NamedTuple):
    """All that a batch's launches depend on."""

    tokens: int
    outputs: int
    one_each: bool  # no two tokens are of one sequence
    splits: int = 1  # of each context, if the backend chooses them on the host


class Workspace(abc.ABC):
    sources: ClassVar[type[KernelSource]]

    def __init__(
        self, device: Gpu, program: Program, blocks: Blocks, layout: StateLayout, max_tokens: int,
        largest_buffer: int = 1 << 62,
    ) -> None:  # fmt: skip
        self.device, self.blocks, self.layout, self.max_tokens = device, blocks, layout, max_tokens
        self.matrices = {tensor: self._load(tensor, largest_buffer) for tensor in program.matrices}
        self.groups, self._plan = [group for group in self.layout.block_bytes if group.paged], program.plan_buffers()
        self.table, self.table_stride = device.allocate(8 * TABLE_ENTRIES), len(COLUMNS) + len(self.groups)
        self._buffers: dict[Hashable, Buffer] = {}

    @abc.abstractmethod
    def launcher(
        self, source: Any, kernel: str, grid: tuple[int, int, int], threads: int, arguments: dict[str, Any]
    ) -> Launch:
        """`source` is one of `sources`. A pointer is a Buffer, an address or None; an array of structs is lists."""

    def _allocate(self, size: int) -> Buffer:
        """For activations and vectors, which last as long as the workspace."""
        return self.device.allocate(size)

    def _load(self, tensor: Tensor, largest_buffer: int) -> Matrix:
        """Uploads a tensor, and repacks it on the device."""
        matrix = Matrix(tensor, largest_buffer)
        matrix.pieces = [self.device.allocate(len(strips) * matrix.strip_bytes) for strips in matrix.piece_ranges()]
        for expert in range(matrix.experts):
            for strips in matrix.piece_ranges(expert * matrix.strips, matrix.strips):
                first = STRIP * (strips.start - expert * matrix.strips)
                last = min(first + STRIP * len(strips), matrix.rows)
                part = tensor.slice(expert * matrix.rows + first, expert * matrix.rows + last)
                for start, stop in part.slabs(_UPLOAD_VALUES, STRIP):
                    self._repack(matrix, whole_blocks(part, start, stop), strips.start + start // STRIP)
                    part.release(start, stop)
        return matrix

    def _repack(self, matrix: Matrix, data: np.ndarray, strip: int) -> None:
        staged, blocks = self.device.allocate(data.nbytes), data.shape[1] // layout_of(matrix.format).file_size
        self.device.upload(staged.address, data)
        arguments = {"source": staged, "target": matrix.strip(strip), "rows": len(data), "blocks": blocks}
        grid = (-(-len(data) // STRIP), matrix.slabs, 1)
        self.launcher(self.sources.matrix(matrix.format), "repack", grid, STRIP, arguments)()

    def memory(self, name: Hashable, size: int) -> Buffer:
        if (name, size) not in self._buffers:
            self._buffers[name, size] = self._allocate(size)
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
        lists, rows, address = list[int](), [], self.blocks.address
        for span in batch.spans:
            starts = []
            for group in self.groups:
                starts.append(self.table.address + 8 * (tokens * self.table_stride + len(lists)))
                lists += map(address, span.pages[group])
            states = list(map(address, span.states)) or [0] * (len(span.tokens) + 1)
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
