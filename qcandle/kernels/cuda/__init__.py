"""The CUDA backend. It reaches the GPU only through `device.Device`."""

from collections.abc import Callable

import numpy as np

from qcandle.kernels.backend import Batch
from qcandle.kernels.cuda.device import Device
from qcandle.kernels.cuda.lowering import FUSED_TOKENS, SCRATCH, SCRATCH_ROWS, Lowering
from qcandle.kernels.cuda.matrix import Matrix
from qcandle.kernels.cuda.workspace import TABLE_ENTRIES, Shape, Workspace, padded, state_layout
from qcandle.program.ops import Experts
from qcandle.program.program import Program
from qcandle.program.state import KVType

MAX_TOKENS = 512
_KEPT_SHAPES = 64
_SMALL_BUFFERS = 16 << 20  # norms, biases and partial results


def memory_needed(program: Program, positions: int, kv_type: KVType, max_tokens: int = MAX_TOKENS) -> int:
    """For the weights, the buffers and a cache of `positions`."""
    widths = list({number: value.width for value, number in program.plan_buffers().items()}.values())
    widths += {op.used * (op.outs[0].width + op.down.weight.columns) for op in program.ops if isinstance(op, Experts)}
    widths += [SCRATCH_ROWS, *(2 * columns for columns in {matrix.columns for matrix in program.matrices})]
    cache = state_layout(program, kv_type).sequence_bytes(positions, max_tokens)
    buffers = SCRATCH + 8 * TABLE_ENTRIES + _SMALL_BUFFERS + 4 * max_tokens * sum(map(padded, widths))
    fill = memory_needed(program.fill, 0, kv_type, max_tokens) if program.fill else 0
    return sum(Matrix(tensor).nbytes for tensor in program.matrices) + cache + buffers + fill


class CudaBackend:
    def __init__(self, program: Program, device: Device, kv_type: KVType = "f16", max_tokens: int = MAX_TOKENS) -> None:
        self.device, self.max_tokens, self._gpu, self.program = device.name, max_tokens, device, program
        self._space = Workspace(device, program, kv_type, max_tokens)
        self.layout, self.blocks, self._lookups = self._space.layout, self._space.blocks, program.lookups
        self._launches: dict[Shape, list[Callable[[], None]]] = {}
        self.fillers = [CudaBackend(program.fill, device, kv_type, max_tokens)] if program.fill else []
        for filler in self.fillers:
            filler.blocks = filler._space.blocks = self.blocks

    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        space, outputs = self._space, {}
        images = list(batch.image_rows(self.program))
        shape, supplied = space.describe(batch, images), batch.supplied(self.program.inputs, self._lookups)
        for value, row, given in [*((value, 0, given) for value, given in supplied.items()), *images]:
            rows = np.zeros((len(given), padded(value.width)), np.float32)
            rows[:, : value.width] = given
            self._gpu.upload(space.buffer(value).address + 4 * row * padded(value.width), rows)
        for launch in self._launches_for(shape):
            launch()
        for name, value in self.program.outputs.items():
            rows = np.empty((shape.outputs if value.selected else shape.tokens, padded(value.width)), np.float32)
            self._gpu.download(space.buffer(value).address, rows)
            outputs[name] = np.ascontiguousarray(rows[:, : value.width])
        return outputs

    def close(self) -> None:
        for filler in self.fillers:
            filler.close()
        del self._space, self._launches, self.blocks, self.program, self._lookups
        self._gpu.release()

    def _launches_for(self, shape: Shape) -> list[Callable[[], None]]:
        launches = self._launches.pop(shape, None)
        if launches is None:
            launches = Lowering(self.program, self._space, shape).launches
            launches = [self._gpu.record(launches)] if shape.tokens <= FUSED_TOKENS else launches
        if len(self._launches) == _KEPT_SHAPES:
            del self._launches[next(iter(self._launches))]  # the least recently used
        self._launches[shape] = launches
        return launches
