"""What a backend is given, and what it must do."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

PAGE = 64
"""Positions in one page of the KV cache."""

KVType = Literal["f16", "q8_0"]
CACHE_BITS: dict[str, float] = {"f16": 16, "q8_0": 8.5}

Page = Any
"""The keys and values of `PAGE` positions, for all the layers with one window, in a backend's own form."""


@dataclass
class Span:
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    start: int  # position of the first
    outputs: int  # how many of the last ones want logits
    pages: dict[int | None, list[Page]]  # by window; None stands for a page that has left the window


@dataclass
class Batch:
    """One step: spans of different sequences, one after another."""

    spans: list[Span]
    source: np.ndarray | None = None  # float32 [tokens, width], for a program that has a `source`

    def __post_init__(self) -> None:
        self.tokens = [token for span in self.spans for token in span.tokens]
        self.positions = [span.start + i for span in self.spans for i in range(len(span.tokens))]
        self.first_rows: list[int] = []
        self.output_rows: list[int] = []
        row = 0
        for span in self.spans:
            self.first_rows.append(row)
            row += len(span.tokens)
            self.output_rows += range(row - span.outputs, row)


class Backend(Protocol):
    device: str  # such as "cpu" or "cuda:0"
    max_tokens: int  # in one batch

    def new_page(self, window: int | None, copy: Page = None) -> Page:
        """A page of zeros, or a copy of one."""

    def run(self, batch: Batch) -> np.ndarray:
        """The program's result as a new float32 [rows, width] array."""

    def close(self) -> None: ...
