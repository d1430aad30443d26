"""Where a format's bits lie in a slab, and the WGSL that picks them out.

A thread expands one run of 32 columns of one row, so every run has the same shape. The 32 rows of a strip take turns
at each item, which makes neighbouring threads read neighbouring memory:

    vectors   [run][vector][row], 16 bytes each   the words of codes that fill whole vectors
    words     [run][word][row]                    the other words of codes
              [block][word][row]                  the scales and mins of groups
              [word][row]                         each block's `d` and `m`
"""

import functools

import numpy as np

from qcandle.kernels.gpu.matrix import multiplies_in_half, slab_words
from qcandle.kernels.gpu.source import gather_bits
from qcandle.kernels.layout import RUN, SLAB, Term, layout_of
from qcandle.quant.formats import BlockFormat, FloatFormat

RUNS = SLAB // RUN


class SlabLayout:
    """Words are counted for one row."""

    def __init__(self, format: FloatFormat | BlockFormat) -> None:
        self.format, self._layout, self.words = format, layout_of(format), slab_words(format)
        self.floats, self.block_runs = isinstance(format, FloatFormat), self._layout.block // RUN
        self.run_words = format.codes.width if isinstance(format, BlockFormat) else RUN * format.size // 4
        self.vectors, self.singles = divmod(self.run_words, 4)
        self.scale_words = 0 if self.floats else self._layout.words - self.block_runs * self.run_words
        self.head = 0 if self.floats else self._layout.head
        self.first_single, self.first_scale = 4 * RUNS * self.vectors, RUNS * self.run_words
        self.first_head = self.first_scale + RUNS // self.block_runs * self.scale_words
        self.fits_half = multiplies_in_half(format)

    def quads(self) -> list[str]:
        """Each four codes of a run as the bytes of a word, from its words `w0`, `w1`, ..."""
        quads = (self._layout.quad(index) for index in range(RUN // 4))
        return [gather_bits([t._replace(word=t.word - self.scale_words) for t in terms], "w{}") for terms in quads]

    def stored_scales(self, run: int) -> str:
        """The scales of the halves of a block's run, then their mins, from its words `s0`, `s1`, ..."""
        assert isinstance(self.format, BlockFormat)
        groups = [(RUN * run + first) // self.format.group for first in (0, RUN // 2)]
        scales = [gather_bits(self._layout.scale(group), "s{}") for group in groups]
        mins = [gather_bits(self._layout.minimum(group), "s{}") if self.format.mins else "0u" for group in groups]
        return f"vec4({', '.join(scales + mins)})"

    def table(self) -> str:
        """The 16 levels as signed bytes."""
        assert isinstance(self.format, BlockFormat) and self.format.table
        words = np.array((self.format.table + (0,) * 16)[:16], np.int8).view("<u4")
        return f"vec4({', '.join(f'{word:#x}u' for word in words)})"

    def repacking(self) -> np.ndarray:
        """For `repack`: where each word's terms start, and then each term as a byte offset, a shift and a mask."""
        layout, words = self._layout, [list[Term]() for _ in range(self.words)]
        for block in range(RUNS // self.block_runs):
            start = block * layout.file_size
            for word in range(self.run_words if self.floats else layout.words):
                terms = [Term(4 * word, 0, 0xFFFFFFFF)] if self.floats else layout.repacked(word)
                words[self._place(block, word)] += [term._replace(word=start + term.word) for term in terms]
            byte = block * self.head
            for offset, size in [] if self.floats else layout.scalars:
                shift = 8 * (byte % 4)
                words[self.first_head + byte // 4].append(Term(start + offset, shift, (256**size - 1) << shift))
                byte += size
        starts = self.words + 1 + 3 * np.cumsum([0, *map(len, words)])
        return np.concatenate([starts, np.ravel([term for terms in words for term in terms])]).astype(np.uint32)

    def _place(self, block: int, word: int) -> int:
        if word < self.scale_words:
            return self.first_scale + block * self.scale_words + word
        run, within = divmod(word - self.scale_words, self.run_words)
        run, whole = run + block * self.block_runs, 4 * self.vectors
        return run * whole + within if within < whole else self.first_single + run * self.singles + within - whole


@functools.cache
def slab_layout(format: FloatFormat | BlockFormat) -> SlabLayout:
    return SlabLayout(format)
