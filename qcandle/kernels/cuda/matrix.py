"""Uploads a tensor and repacks it on the device."""

from qcandle.kernels.cuda.device import Buffer, Device
from qcandle.kernels.cuda.formats import slab_words
from qcandle.kernels.cuda.sources import Source, pack_arguments
from qcandle.kernels.layout import SLAB, STRIP, Strips, layout_of, whole_blocks
from qcandle.quant.tensor import Tensor

_UPLOAD_VALUES = 1 << 25


class Matrix(Strips):
    """[expert][strip][slab], with rows padded to whole slabs."""

    buffer: Buffer

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self.slabs = -(-self.columns // SLAB)
        self.strip_bytes = self.slabs * STRIP * 4 * slab_words(self.format)
        self.nbytes = self.experts * self.strips * self.strip_bytes
        self.source = Source("matrix.cu", (self.format,))

    def strip(self, index: int) -> int:
        return self.buffer.address + index * self.strip_bytes


def load_matrix(device: Device, tensor: Tensor) -> Matrix:
    matrix = Matrix(tensor)
    matrix.buffer = device.allocate(matrix.nbytes)
    for expert in range(matrix.experts):
        part = tensor.slice(expert * matrix.rows, (expert + 1) * matrix.rows)
        for start, stop in part.slabs(_UPLOAD_VALUES, STRIP):
            data = whole_blocks(part, start, stop)
            staged = device.allocate(data.nbytes)
            device.upload(staged.address, data)
            part.release(start, stop)
            arguments = {
                "source": staged,
                "target": matrix.strip(expert * matrix.strips + start // STRIP),
                "rows": len(data),
                "blocks": data.shape[1] // layout_of(matrix.format).file_size,
            }
            grid = (-(-len(data) // STRIP), matrix.slabs, 1)
            device.launcher(matrix.source, "repack", grid, STRIP, pack_arguments(matrix.source, "repack", arguments))()
    return matrix
