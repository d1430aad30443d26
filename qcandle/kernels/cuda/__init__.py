"""The CUDA backend. It reaches the GPU only through `device.Device`."""

from collections.abc import Callable

import numpy as np

from qcandle.kernels.backend import PAGE, Batch, KVType
from qcandle.kernels.cuda.device import Buffer, Device
from qcandle.kernels.cuda.lowering import FUSED_TOKENS, SCRATCH, SCRATCH_ROWS, Lowering
from qcandle.kernels.cuda.matrix import Matrix
from qcandle.kernels.cuda.workspace import TABLE_ENTRIES, Shape, Workspace, layer_page_bytes, padded
from qcandle.program.ops import Experts, Program

MAX_TOKENS = 512
_KEPT_SHAPES = 64
_SMALL_BUFFERS = 16 << 20  # norms, biases and partial results


def memory_needed(program: Program, positions: int, kv_type: KVType) -> int:
    """For the weights, the buffers and a cache of `positions`."""
    widths = list({number: value.width for value, number in program.plan_buffers().items()}.values())
    widths += {op.used * (op.x.width + op.down.columns) for op in program.ops if isinstance(op, Experts)}
    widths += [SCRATCH_ROWS, *(2 * columns for columns in {matrix.columns for matrix in program.matrices})]
    pages = (-(-min(positions, (op.window or positions) + MAX_TOKENS) // PAGE) for op in program.attentions)
    cache = sum(count * layer_page_bytes(op, kv_type) for count, op in zip(pages, program.attentions, strict=True))
    buffers = SCRATCH + 8 * TABLE_ENTRIES + _SMALL_BUFFERS + 4 * MAX_TOKENS * sum(map(padded, widths))
    return sum(Matrix(tensor).nbytes for tensor in program.matrices) + cache + buffers


class CudaBackend:
    max_tokens = MAX_TOKENS

    def __init__(self, program: Program, device: Device, kv_type: KVType = "f16") -> None:
        self.device, self._gpu, self._program = device.name, device, program
        self._space = Workspace(device, program, kv_type, self.max_tokens)
        self._launches: dict[Shape, list[Callable[[], None]]] = {}

    def new_page(self, window: int | None, copy: Buffer | None = None) -> Buffer:
        page = self._gpu.allocate(self._space.page_bytes[window])
        if copy:
            self._gpu.copy(page, copy)
        return page

    def run(self, batch: Batch) -> np.ndarray:
        space, source, result = self._space, self._program.source, self._program.result
        shape = space.describe(batch)
        if source and batch.source is not None:
            self._gpu.upload(
                space.buffer(source).address, np.pad(batch.source, ((0, 0), (0, padded(source.width) - source.width)))
            )
        for launch in self._launches_for(shape):
            launch()
        rows = np.empty((shape.outputs if result.selected else shape.tokens, padded(result.width)), np.float32)
        self._gpu.download(space.buffer(result).address, rows)
        return np.ascontiguousarray(rows[:, : result.width])

    def close(self) -> None:
        del self._space, self._launches
        self._gpu.release()

    def _launches_for(self, shape: Shape) -> list[Callable[[], None]]:
        launches = self._launches.pop(shape, None)
        if launches is None:
            launches = Lowering(self._program, self._space, shape).launches
            launches = [self._gpu.record(launches)] if shape.tokens <= FUSED_TOKENS else launches
        if len(self._launches) == _KEPT_SHAPES:
            del self._launches[next(iter(self._launches))]  # the least recently used
        self._launches[shape] = launches
        return launches
