"""One model on two backends: the first layers on one, and the rest on the other."""

from dataclasses import replace

import numpy as np

from qcandle.kernels.backend import Backend, Batch, Page
from qcandle.program.ops import Program


class SplitBackend:
    """A page is a pair, with None for a part that has no layer of that window."""

    def __init__(self, parts: list[tuple[Program, Backend]]) -> None:
        self._parts = [(program.windows, backend) for program, backend in parts]
        self.device = "+".join(backend.device for _, backend in parts)
        self.max_tokens = min(backend.max_tokens for _, backend in parts)

    def new_page(self, window: int | None, copy: Page = None) -> Page:
        return tuple(
            backend.new_page(window, copy and copy[index]) if window in windows else None
            for index, (windows, backend) in enumerate(self._parts)
        )

    def run(self, batch: Batch) -> np.ndarray:
        hidden = batch.source
        for index, (windows, backend) in enumerate(self._parts):
            spans = [
                replace(
                    span, pages={window: [page and page[index] for page in span.pages[window]] for window in windows}
                )
                for span in batch.spans
            ]
            hidden = backend.run(Batch(spans, hidden))
        assert hidden is not None
        return hidden

    def close(self) -> None:
        for _, backend in self._parts:
            backend.close()
