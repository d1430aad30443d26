"""What a backend is given, and what it must do."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from qcandle.program.ops import Activations, Lookup
from qcandle.program.program import Program
from qcandle.program.state import Group, StateLayout

NO_BLOCK = 0
"""In place of a block id: a page that has left its window, or the recurrent state of no tokens, which is zeros."""

SHORTLIST = 128
"""A shortlist of logits has at least this many of the largest, and all that tie with them."""


@dataclass
class Span:
    """Consecutive tokens of one sequence, and the ids of the blocks that hold its state."""

    tokens: list[int]
    start: int  # position of the first
    outputs: int  # how many of the last ones want an output
    pages: Mapping[Group, Sequence[int]] = field(default_factory=dict)  # from position 0
    states: Sequence[int] = ()  # token `i` reads the recurrent state in `states[i]`, and writes `states[i + 1]`
    encoded: int = 0  # positions in the fixed state
    extra: int = 0  # the first so many of the `outputs` are not among the `MAIN_ROWS`
    # The position of each image's first token here, and float32 [tokens, width] to take in place of their embeddings.
    images: list[tuple[int, np.ndarray]] = field(default_factory=list)
    coordinates: np.ndarray | None = None  # integers [tokens, 3] that RoPE takes in place of the positions
    shortlist: int = 0  # if not 0, a shortlist of the first so many logits will do for its one output

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def horizons(self) -> list[int]:
        """For each token, the last position that it sees if the tokens of an image see each other."""
        horizons = list(range(self.start, self.end))
        for first, rows in self.images:
            start, stop = max(first - self.start, 0), max(first + len(rows) - self.start, 0)
            horizons[start:stop] = [first + len(rows) - 1] * (stop - start)
        return horizons


@dataclass
class Batch:
    """One step: spans of different sequences, one after another with no padding."""

    spans: list[Span]
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # float32 [tokens, width] each

    def __post_init__(self) -> None:
        self.tokens = [token for span in self.spans for token in span.tokens]
        self.positions = [position for span in self.spans for position in range(span.start, span.end)]
        self.first_rows: list[int] = []
        self.output_rows: list[int] = []
        self.main_rows: list[int] = []  # indices into `output_rows`
        row = 0
        for span in self.spans:
            self.first_rows.append(row)
            row += len(span.tokens)
            self.main_rows += range(len(self.output_rows) + span.extra, len(self.output_rows) + span.outputs)
            self.output_rows += range(row - span.outputs, row)

    @property
    def shortlist(self) -> int:
        """That of all the spans that want an output, or 0 if they differ."""
        asked = {span.shortlist for span in self.spans if span.outputs}
        return asked.pop() if len(asked) == 1 else 0

    def placed_spans(self) -> Iterator[tuple[Span, int]]:
        """Each with its first row."""
        return zip(self.spans, self.first_rows, strict=True)

    def selected(self) -> "Batch":
        """Only the tokens that want an output, for the ops that read a cache and write none."""
        spans = (span for span in self.spans if span.outputs)
        return Batch([replace(s, tokens=s.tokens[-s.outputs :], start=s.end - s.outputs, states=()) for s in spans])

    def at_fixed_end(self) -> "Batch":
        """As cross-attention sees it: each span ends where its fixed state does, so it may start before 0."""
        return Batch([replace(span, start=span.encoded - len(span.tokens)) for span in self.spans])

    def rope_positions(self) -> np.ndarray:
        """[tokens], or [tokens, 3] if any span has coordinates."""
        positions = np.array(self.positions)
        for span, row in self.placed_spans():
            if span.coordinates is not None:
                positions = positions if positions.ndim == 2 else positions[:, None].repeat(3, 1)
                positions[row : row + len(span.tokens)] = span.coordinates[-len(span.tokens) :]
        return positions

    def image_rows(self, program: Program) -> Iterator[tuple[Activations, int, np.ndarray]]:
        """What a backend copies into the outputs of `Embed` ops, which skip those rows: a value, a row, and rows."""
        for span, row in self.placed_spans():
            for position, rows in span.images:
                for index, op in enumerate(program.token_embeds):
                    given = np.zeros((len(rows), op.table.columns), np.float32) if index else rows
                    yield op.outs[0], row + position - span.start, given

    def look_up(self, op: Lookup) -> np.ndarray:
        return op.rows(self.tokens if op.index == "token" else self.positions)

    def supplied(self, inputs: Mapping[str, Activations], lookups: list[Lookup]) -> dict[Activations, np.ndarray]:
        """The values that a backend copies in before it runs a step."""
        values = {value: self.inputs[name] for name, value in inputs.items()}
        return values | {op.outs[0]: self.look_up(op) for op in lookups}


class BlockStorage(Protocol):
    """Holds blocks of state under the ids that the state store gives them."""

    def free_memory(self) -> int:
        """Bytes that more blocks could take now."""

    def allocate(self, block: int, group: Group) -> None:
        """May raise MemoryError. A block is written before it is read, so it may hold anything."""

    def copy(self, source: int, target: int) -> None: ...

    def free(self, block: int) -> None: ...


class Backend(Protocol):
    program: Program
    device: str  # such as "cpu" or "cuda:0"
    max_tokens: int  # in one batch
    layout: StateLayout

    @property
    def blocks(self) -> BlockStorage: ...

    @property
    def fillers(self) -> Sequence["Backend"]:
        """Between them they run `program.fill`, and write into `blocks`."""

    def run(self, batch: Batch) -> Mapping[str, np.ndarray]:
        """The program's outputs, as new float32 [rows, width] arrays.

        If the batch allows a `shortlist`, "logits" may be [rows, 2, any number]: token ids, then their logits.
        """

    def close(self) -> None: ...


def run_rows(backend: Backend, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs for any number of rows, of a program that keeps no state and reads no tokens."""
    count, program = len(inputs[0]), backend.program
    results = [np.empty((count, value.width), np.float32) for value in program.outputs.values()]
    for start in range(0, count, backend.max_tokens):
        rows = min(backend.max_tokens, count - start)
        part = {name: values[start : start + rows] for name, values in zip(program.inputs, inputs, strict=True)}
        for result, values in zip(results, backend.run(Batch([Span([0] * rows, 0, rows)], part)).values(), strict=True):
            result[start : start + rows] = values
    return results
