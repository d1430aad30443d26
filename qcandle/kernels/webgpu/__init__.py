"""The WebGPU backend, for Metal, Vulkan and DirectX 12. Only `device.py` and `adapters.py` import wgpu."""

from typing import TYPE_CHECKING

from qcandle.base.errors import QcandleError
from qcandle.kernels.gpu.backend import MAX_TOKENS, GpuBackend
from qcandle.kernels.gpu.device import Launch
from qcandle.kernels.gpu.host_calls import recorded
from qcandle.kernels.gpu.lowering import FUSED_TOKENS
from qcandle.kernels.gpu.workspace import Shape
from qcandle.kernels.webgpu.blocks import Blocks
from qcandle.kernels.webgpu.lowering import HEAD_PADDING, WebGpuLowering
from qcandle.kernels.webgpu.workspace import WebGpuWorkspace, most_tokens, scratch_widths
from qcandle.program.program import Program
from qcandle.program.state import KVType, StateLayout

if TYPE_CHECKING:
    from qcandle.kernels.webgpu.device import Device

_PROMPT_DISPATCHES = 16  # in one submission: the system resets a GPU that is busy with one for a few seconds


class WebGpuBackend(GpuBackend):
    blocks: Blocks

    def __init__(
        self, program: Program, device: "Device", kv_type: KVType = "f16", max_tokens: int = MAX_TOKENS,
        blocks: Blocks | None = None,
    ) -> None:  # fmt: skip
        """`max_tokens` is lowered until every activation fits in one binding."""
        most = most_tokens(program, device.largest_buffer)
        if most < (program.lookahead if program.causal else max_tokens):
            raise QcandleError(
                f"The model reads up to {max_tokens} tokens at once, but the buffers of {device.name} "
                f"hold only {most}. Lower --context, or use --device cpu."
            )
        super().__init__(program, device, kv_type, min(max_tokens, most), blocks)
        self.blocks.on_resize.append(self._launches.clear)  # their bind groups hold the old buffers

    @staticmethod
    def _state_layout(program: Program, kv_type: KVType) -> StateLayout:
        return StateLayout(program.states, kv_type, HEAD_PADDING[kv_type])

    def _create_blocks(self, layout: StateLayout) -> Blocks:
        return Blocks(self._gpu, layout)

    def _create_workspace(self) -> WebGpuWorkspace:
        return WebGpuWorkspace(self._gpu, self.program, self.blocks, self.layout, self.max_tokens)

    def _lower(self, shape: Shape) -> list[Launch]:
        launches = WebGpuLowering(self.program, self._space, shape).launches
        if shape.tokens <= FUSED_TOKENS:
            return recorded(self._gpu, launches)
        parts = (launches[start : start + _PROMPT_DISPATCHES] for start in range(0, len(launches), _PROMPT_DISPATCHES))
        return [launch for part in parts for launch in recorded(self._gpu, part)]

    @staticmethod
    def _scratch_bytes(program: Program, max_tokens: int) -> int:
        return 4 * max_tokens * sum(scratch_widths(program))
