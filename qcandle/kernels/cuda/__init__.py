"""The CUDA backend. It reaches the GPU only through `device.Device`."""

from qcandle.kernels.cuda.blocks import Blocks
from qcandle.kernels.cuda.lowering import SCRATCH, SCRATCH_ROWS, CudaLowering
from qcandle.kernels.cuda.workspace import CudaWorkspace
from qcandle.kernels.gpu.backend import GpuBackend
from qcandle.kernels.gpu.device import Launch
from qcandle.kernels.gpu.lowering import FUSED_TOKENS
from qcandle.kernels.gpu.workspace import Shape, padded
from qcandle.program.program import Program
from qcandle.program.state import StateLayout


class CudaBackend(GpuBackend):
    def _create_blocks(self, layout: StateLayout) -> Blocks:
        return Blocks(self._gpu, layout)

    def _create_workspace(self) -> CudaWorkspace:
        return CudaWorkspace(self._gpu, self.program, self.blocks, self.layout, self.max_tokens)

    def _lower(self, shape: Shape) -> list[Launch]:
        """A step that needs no cuBLAS is one graph."""
        launches = CudaLowering(self.program, self._space, shape).launches
        return [self._gpu.record(launches)] if shape.tokens <= FUSED_TOKENS else launches

    @staticmethod
    def _scratch_bytes(program: Program, max_tokens: int) -> int:
        widths = [SCRATCH_ROWS, *(2 * columns for columns in {matrix.columns for matrix in program.matrices})]
        return SCRATCH + 4 * max_tokens * sum(map(padded, widths))
