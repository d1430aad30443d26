"""A backend on a GPU: it describes a batch, runs the launches for its shape, and reads the outputs back."""

import abc
from typing import Any

import numpy as np

from qcandle.kernels.backend import Batch
from qcandle.kernels.gpu.device import Launch
from qcandle.kernels.gpu.host_calls import download_rows, upload_rows
from qcandle.kernels.gpu.matrix import Matrix
from qcandle.kernels.gpu.workspace import (
    TABLE_ENTRIES,
    Blocks,
    Shape,
    Workspace,
    activation_widths,
    padded,
    state_layout,
)
from qcandle.program.program import Program
from qcandle.program.state import KVType, StateLayout

MAX_TOKENS = 512
_KEPT_SHAPES = 64
_SMALL_BUFFERS = 16 << 20  # norms, biases and partial results


class GpuBackend(abc.ABC):
    def __init__(
        self, program: Program, device: Any, kv_type: KVType = "f16", max_tokens: int = MAX_TOKENS,
        blocks: Blocks | None = None,
    ) -> None:  # fmt: skip
        """A filler is given the `blocks` that it writes."""
        self.device, self.max_tokens, self._gpu, self.program = device.name, max_tokens, device, program
        self.layout, self._lookups = self._state_layout(program, kv_type), program.lookups
        self.blocks = blocks or self._create_blocks(self.layout)
        self._space = self._create_workspace()
        self._launches: dict[Shape, list[Launch]] = {}
        fill = program.fill
        self.fillers: list[GpuBackend] = [type(self)(fill, device, kv_type, max_tokens, self.blocks)] if fill else []

    @staticmethod
    def _state_layout(program: Program, kv_type: KVType) -> StateLayout:
        return state_layout(program, kv_type)

    @abc.abstractmethod
    def _create_blocks(self, layout: StateLayout) -> Blocks: ...

    @abc.abstractmethod
    def _create_workspace(self) -> Workspace: ...

    @abc.abstractmethod
    def _lower(self, shape: Shape) -> list[Launch]: ...

    @staticmethod
    @abc.abstractmethod
    def _scratch_bytes(program: Program, max_tokens: int) -> int:
        """What this backend's own kernels need."""

    @classmethod
    def memory_needed(cls, program: Program, positions: int, kv_type: KVType, max_tokens: int = MAX_TOKENS) -> int:
        """For the weights, the buffers and a cache of `positions`."""
        cache = cls._state_layout(program, kv_type).sequence_bytes(positions, max_tokens)
        buffers = 8 * TABLE_ENTRIES + _SMALL_BUFFERS + 4 * max_tokens * sum(map(padded, activation_widths(program)))
        fill = cls.memory_needed(program.fill, 0, kv_type, max_tokens) if program.fill else 0
        weights = sum(Matrix(tensor).nbytes for tensor in program.matrices)
        return weights + cache + buffers + cls._scratch_bytes(program, max_tokens) + fill

    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        space, images = self._space, list(batch.image_rows(self.program))
        shape, supplied = space.describe(batch, images), batch.supplied(self.program.inputs, self._lookups)
        for value, row, given in [*((value, 0, given) for value, given in supplied.items()), *images]:
            self._supply(space.buffer(value).address + 4 * row * padded(value.width), given)
        for launch in self._launches_for(shape):
            launch()
        return {
            name: self._output(name, batch, shape.outputs if value.selected else shape.tokens)
            for name, value in self.program.outputs.items()
        }

    def _supply(self, address: int, rows: Any) -> None:
        upload_rows(self._gpu, address, rows)

    def _output(self, name: str, batch: Batch, count: int) -> Any:
        value = self.program.outputs[name]
        return download_rows(self._gpu, self._space.buffer(value), count, value.width)

    def close(self) -> None:
        for filler in self.fillers:
            filler.close()
        del self._space, self._launches, self.blocks, self.program, self._lookups
        self._gpu.release()

    def _launches_for(self, shape: Shape) -> list[Launch]:
        launches = self._launches.pop(shape, None)
        if launches is None:
            launches = self._lower(shape)
        if len(self._launches) == _KEPT_SHAPES:
            del self._launches[next(iter(self._launches))]  # the least recently used
        self._launches[shape] = launches
        return launches
