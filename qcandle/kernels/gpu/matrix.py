"""A matrix as a GPU holds it."""

from qcandle.kernels.gpu.device import Buffer
from qcandle.kernels.layout import SLAB, STRIP, Strips, layout_of
from qcandle.quant.formats import BlockFormat, FloatFormat
from qcandle.quant.tensor import Tensor


def slab_words(format: FloatFormat | BlockFormat) -> int:
    """For one row."""
    return -(-SLAB // layout_of(format).block * layout_of(format).size // 4)


def multiplies_in_half(format: FloatFormat | BlockFormat) -> bool:
    """F32 and BF16 hold values that float16 cannot, so a prompt's products take them as float32."""
    return not isinstance(format, FloatFormat) or format.exponent_bits == 5


class Matrix(Strips):
    """[expert][strip][slab], with rows padded to whole slabs. If it exceeds `largest_buffer`, it is in pieces."""

    def __init__(self, tensor: Tensor, largest_buffer: int = 1 << 62) -> None:
        super().__init__(tensor)
        self.slabs = -(-self.columns // SLAB)
        self.strip_bytes = self.slabs * STRIP * 4 * slab_words(self.format)
        self.nbytes = self.experts * self.strips * self.strip_bytes
        self.piece_strips = max(largest_buffer // self.strip_bytes, 1)
        self.pieces: list[Buffer] = []

    @property
    def buffer(self) -> Buffer:
        """Of a matrix that is in one piece."""
        (buffer,) = self.pieces
        return buffer

    def piece_ranges(self, first: int = 0, count: int | None = None) -> list[range]:
        """Some strips, by default all, cut where the pieces end. Strips count over all the experts."""
        stop, step = self.experts * self.strips if count is None else first + count, self.piece_strips
        return [range(max(start, first), min(start + step, stop)) for start in range(first // step * step, stop, step)]

    def strip(self, index: int) -> int:
        """Its address."""
        piece, within = divmod(index, self.piece_strips)
        return self.pieces[piece].address + within * self.strip_bytes
