"""The CUDA backend. It reaches the GPU only through `device.Device`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qcandle.kernels.backend import SHORTLIST, Batch
from qcandle.kernels.cuda.blocks import Blocks
from qcandle.kernels.cuda.device import Device, Link
from qcandle.kernels.cuda.fusion import fused
from qcandle.kernels.cuda.lowering import SCRATCH, SCRATCH_ROWS
from qcandle.kernels.cuda.sources import Source
from qcandle.kernels.cuda.tensor_cores import BATCH_TOKENS, TensorCoreLowering
from qcandle.kernels.cuda.workspace import Call, CudaWorkspace
from qcandle.kernels.gpu.backend import GpuBackend
from qcandle.kernels.gpu.device import Buffer, Launch
from qcandle.kernels.gpu.host_calls import HostCall, recorded
from qcandle.kernels.gpu.lowering import FUSED_TOKENS
from qcandle.kernels.gpu.workspace import Shape, padded
from qcandle.program.ops import Activations, Experts
from qcandle.program.program import Program
from qcandle.program.state import StateLayout

_SHORTLIST_ROOM = 2 * SHORTLIST


class _HeldRows(NamedTuple):
    """An output that waits on its GPU for the next stage to fetch it."""

    buffer: Buffer
    link: Link


class CudaBackend(GpuBackend):
    _space: CudaWorkspace
    link: Link | None = None  # to the GPU of the next stage

    @property
    def gpu(self) -> Device:
        return self._gpu

    def _create_blocks(self, layout: StateLayout) -> Blocks:
        return Blocks(self._gpu, layout)

    def _create_workspace(self) -> CudaWorkspace:
        return CudaWorkspace(self._gpu, self.program, self.blocks, self.layout, self.max_tokens)

    def _lower(self, shape: Shape) -> list[Launch]:
        """A decoding step that needs no cuBLAS is one graph."""
        launches = TensorCoreLowering(self.program, self._space, shape).launches
        launches = list(fused(launches)) if "fusion" in self._space.paths else launches
        repeats = shape.tokens <= (BATCH_TOKENS if shape.one_each else FUSED_TOKENS)
        recordable = all(isinstance(launch, Call | HostCall) for launch in launches)
        launches = [launch.compiled() if isinstance(launch, Call) else launch for launch in launches]
        return recorded(self._gpu, launches) if repeats and recordable else launches

    def _supply(self, address: int, rows: np.ndarray | _HeldRows) -> None:
        if isinstance(rows, _HeldRows):
            rows.link(address, rows.buffer)
        else:
            super()._supply(address, rows)

    def _output(self, name: str, batch: Batch, count: int) -> np.ndarray | _HeldRows:
        value, among = self.program.outputs[name], batch.shortlist
        if self.link and count > FUSED_TOKENS:  # fewer rows are as quick through the host
            held = self.gpu.allocate(4 * count * padded(value.width))
            self.gpu.copy(held, replace(self._space.buffer(value), size=held.size))
            self.gpu.synchronize()
            return _HeldRows(held, self.link)
        if name == "logits" and value.selected and among > _SHORTLIST_ROOM and "top-k" in self._space.paths:
            lists = self._shortlists(value, count, min(among, value.width))
            if lists[:, 0, 0].min() >= 0:
                return lists
        return super()._output(name, batch, count)

    def _shortlists(self, logits: Activations, count: int, among: int) -> np.ndarray:
        space, lists = self._space, np.empty((count, 2, _SHORTLIST_ROOM), np.float32)
        out = space.memory("shortlists", 8 * self.max_tokens * _SHORTLIST_ROOM)
        sizes = {"width": logits.width, "among": among, "wanted": SHORTLIST, "room": _SHORTLIST_ROOM}
        arguments = {"logits": space.buffer(logits), "out": out, **sizes}
        space.launcher(Source("shortlist.cu"), "shortlist", (count, 1, 1), 1024, arguments)()
        self.gpu.download(out.address, lists)
        return lists

    @staticmethod
    def _scratch_bytes(program: Program, max_tokens: int) -> int:
        """Inputs are normalized and staged: 4 and 6 bytes a value, and 2 for those of each chosen expert."""
        columns = sum({padded(matrix.columns) for matrix in program.matrices})
        slots = sum({op.used * padded(op.down.weight.columns) for op in program.ops if isinstance(op, Experts)})
        return SCRATCH + max_tokens * (4 * SCRATCH_ROWS + 10 * columns + 2 * slots)
