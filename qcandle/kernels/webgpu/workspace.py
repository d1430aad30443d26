"""A program's memory on a WebGPU device, and the binding of a kernel's arguments to it."""

import struct
from typing import TYPE_CHECKING, Any

import numpy as np

from qcandle.kernels.backend import Batch
from qcandle.kernels.gpu.device import Buffer, Launch
from qcandle.kernels.gpu.lowering import FUSED_TOKENS
from qcandle.kernels.gpu.matrix import Matrix
from qcandle.kernels.gpu.source import KernelSource
from qcandle.kernels.gpu.workspace import Shape, Workspace, activation_widths, padded
from qcandle.kernels.layout import STRIP
from qcandle.kernels.webgpu import shaders
from qcandle.kernels.webgpu.blocks import Blocks, Pool
from qcandle.kernels.webgpu.formats import slab_layout
from qcandle.kernels.webgpu.shaders import OFFSET_BITS, Argument, Binding, Shader, Source
from qcandle.program.ops import Activations, Experts, HeadLinear, Linear
from qcandle.program.program import Program
from qcandle.program.state import StateLayout
from qcandle.quant.formats import Format

if TYPE_CHECKING:
    from qcandle.kernels.webgpu.device import Device

MAX_SPLITS = 16
_SPLIT_POSITIONS = 256  # a context up to this long is not split among workgroups
_ALIGNMENT = 256  # an arena starts with so many unused bytes, so that an offset of 0 is a null pointer
_VECTORS = 4 << 20  # room in an arena for norms and biases
_BINDINGS = {
    "table": shaders.TABLE, "indices": shaders.TABLE, "file": shaders.WORDS, "terms": shaders.WORDS,
    "packed": shaders.WRITTEN_WORDS,
}  # fmt: skip
"""By the name of a pointer. Any other is into an arena or a matrix."""


def scratch_widths(program: Program) -> list[int]:
    """The values for each token in the buffers that lie between the kernels of one op."""
    widths = {padded(op.x.width) for op in program.ops if isinstance(op, Linear) and op.norm}
    for op in program.ops:
        if isinstance(op, HeadLinear):
            widths |= {op.weight.shape[0] * padded(size) for size in op.weight.shape[1:]}
        elif isinstance(op, Experts):
            widths |= {op.used * padded(size) for size in op.down.weight.shape[1:]} | {padded(2 * op.experts)}
    return list(widths)


def most_tokens(program: Program, largest_buffer: int) -> int:
    widest = max(map(padded, activation_widths(program) + scratch_widths(program)))
    return max((largest_buffer - _ALIGNMENT) // (4 * widest), 1)


class WebGpuWorkspace(Workspace):
    """Activations and vectors share a few large buffers, since a kernel may be allowed only eight bindings."""

    sources = Source
    device: "Device"

    def __init__(
        self, device: "Device", program: Program, blocks: Blocks, layout: StateLayout, max_tokens: int
    ) -> None:
        widths = activation_widths(program) + scratch_widths(program)
        self._expected = 4 * max_tokens * sum(map(padded, widths))  # bytes that are still to be asked for
        self._arenas: dict[int, Buffer] = {}  # by number
        self._filled: dict[int, int] = {}
        self._repackings: dict[Format, Buffer] = {}
        super().__init__(device, program, blocks, layout, max_tokens, device.largest_buffer)

    def describe(self, batch: Batch, images: list[tuple[Activations, int, np.ndarray]]) -> Shape:
        shape = super().describe(batch, images)
        longest = max(max(span.end, span.encoded) for span in batch.spans)
        splits = min(1 << ((longest - 1) // _SPLIT_POSITIONS).bit_length(), MAX_SPLITS)
        return shape._replace(splits=splits) if shape.tokens <= FUSED_TOKENS else shape

    def _allocate(self, size: int) -> Buffer:
        taken = -(-size // _ALIGNMENT) * _ALIGNMENT
        number = next((n for n, arena in self._arenas.items() if self._filled[n] + taken <= arena.size), None)
        if number is None:
            wanted = min(max(self._expected, 0) + _VECTORS, self.device.largest_buffer)
            arena = self.device.allocate(max(wanted, _ALIGNMENT + taken))
            number, self._expected = arena.address >> OFFSET_BITS, self._expected - arena.size
            self._arenas[number], self._filled[number] = arena, _ALIGNMENT
        self._filled[number] += taken
        arena = self._arenas[number]
        return Buffer(arena.address + self._filled[number] - taken, size, arena.owner)

    def _repack(self, matrix: Matrix, data: np.ndarray, strip: int) -> None:
        """One kernel serves every format, from a list of terms."""
        layout = slab_layout(matrix.format)
        if matrix.format not in self._repackings:
            self._repackings[matrix.format] = self._uploaded(layout.repacking())
        arguments = {
            "file": self._uploaded(data), "terms": self._repackings[matrix.format], "packed": matrix.strip(strip),
            "rows": len(data), "row_bytes": data.shape[1], "slab_bytes": matrix.format.row_bytes(padded(1)),
            "words": layout.words, "vector_words": layout.first_single,
        }  # fmt: skip
        self.launcher(Source("repack.wgsl"), "repack", (-(-len(data) // STRIP), matrix.slabs, 1), 256, arguments)()

    def _uploaded(self, array: np.ndarray) -> Buffer:
        buffer = self.device.allocate(array.nbytes)
        self.device.upload(buffer.address, array)
        return buffer

    def launcher(
        self, source: KernelSource, kernel: str, grid: tuple[int, int, int], threads: int, arguments: dict[str, Any]
    ) -> Launch:
        """`operands` is a list of pointers, strides and repeats. The grid is passed too."""
        values: dict[str, Any] = arguments | dict(zip(("grid_x", "grid_y", "grid_z"), grid, strict=True))
        for index, operand in enumerate(values.pop("operands", ())):
            values |= zip((f"operand{index}", f"stride{index}", f"repeat{index}"), operand, strict=True)
        bound: dict[int, Binding] = {}  # by the buffer's number

        def bind(number: int, binding: Binding) -> int:
            bound[number] = binding
            return list(bound).index(number)

        fields, words = [], []
        for name, value in values.items():
            value = value.address if isinstance(value, Buffer) else value
            if isinstance(value, float):
                fields.append(Argument(name, "f32"))
                words.append(struct.pack("f", value))
                continue
            if isinstance(value, Pool):
                segments = [bind(each.address >> OFFSET_BITS, shaders.STATE) for each in value.segments]
                fields += Argument(name, "u32", tuple(segments)), Argument("slot_bytes", "u32")
                words.append(struct.pack("II", value.segment_slots, value.size))
                continue
            number, offset = divmod(int(value or 0), 1 << OFFSET_BITS)
            if value is None:  # it may be a pointer, which is then never followed
                number = next((each for each in bound if each in self._arenas), next(iter(self._arenas)))
            if number:
                binding = shaders.FLOATS if number in self._arenas else _BINDINGS.get(name, shaders.WEIGHTS)
                offset //= binding.size
            fields.append(Argument(name, "u32", (bind(number, binding),) if number else ()))
            words.append(struct.pack("I", offset))
        shader = Shader(source, kernel, threads, tuple(fields), tuple(bound.values()))
        return self.device.dispatch(shader, grid, b"".join(words), list(bound))
