"""What a model is run on while it is measured."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np

from qcandle.base import cache

_SOURCE_SHARE = 8  # an encoder's position counts for less, or a few windows of audio would leave the decoder no text


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence, which runs from an empty context."""

    tokens: list[int]
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # [tokens, width] for each of the program's
    source: "Sample | None" = None  # what the encoder of an encoder-decoder model reads

    @property
    def size(self) -> int:
        return len(self.tokens) + (len(self.source.tokens) // _SOURCE_SHARE if self.source else 0)

    def head(self, length: int) -> "Sample":
        return Sample(self.tokens[:length], {name: rows[:length] for name, rows in self.inputs.items()}, self.source)

    def digest(self) -> str:
        inputs = (rows.tobytes() for rows in self.inputs.values())
        return cache.digest(repr(self.tokens), self.source.digest() if self.source else "", *inputs)


def of_tokens(chunks: Iterable[Sequence[int]] | np.ndarray) -> list[Sample]:
    return [Sample(list(map(int, chunk))) for chunk in chunks]


def spans(lengths: Iterable[int]) -> list[slice]:
    """The rows of sequences that lie one after another."""
    return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


def batches(samples: Iterable[Sample], size: int) -> Iterator[list[Sample]]:
    """Runs of at most `size` tokens, or of one sample."""
    batch, total = list[Sample](), 0
    for sample in samples:
        if batch and total + sample.size > size:
            yield batch
            batch, total = [], 0
        batch.append(sample)
        total += sample.size
    if batch:
        yield batch


def spread(samples: list[Sample], size: int, length: int) -> list[Sample]:
    """About `size` tokens from all over the samples, with at most `length` from the start of each."""
    heads = [sample.head(length) for sample in samples]
    return next(batches(heads[:: max(1, sum(head.size for head in heads) // size)], size))
