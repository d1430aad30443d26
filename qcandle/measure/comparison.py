"""Several models against one reference, which runs once over the text.

One model stays in memory beside its reference. Several take turns: the reference scores as many chunks as their logits
have room for, and then each model is loaded in turn and scores the same ones.
"""

import contextlib
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from qcandle import models
from qcandle.base import report, system
from qcandle.loaders.model_file import ModelFile
from qcandle.measure import perplexity
from qcandle.program.state import KVType
from qcandle.runtime.devices import create_engine
from qcandle.runtime.engine import Engine

LOGITS_BYTES = 2 << 30  # of the reference's in a turn; or a quarter of the free memory
_MOST_CHUNKS = 1024  # in a turn


def _turn_length(reference: ModelFile | None, length: int) -> int:
    """In chunks."""
    chunk_bytes = 4 * (length // 2) * models.identify(reference).vocabulary if reference else 1
    return min(max(min(LOGITS_BYTES, system.available_memory() // 4) // chunk_bytes, 1), _MOST_CHUNKS)


def compare(
    files: Sequence[ModelFile], reference: ModelFile | None, texts: Sequence[Iterable[list[int]]], count: int,
    length: int, kv_type: KVType = "f16", **placement: Any,
) -> list[list[perplexity.Tally]]:  # fmt: skip
    """A tally for each file and text. A text is chunks of `length` tokens, and `count` is their total, or 0."""
    tallies = [[perplexity.Tally() for _ in texts] for _ in files]
    chunks = ((index, chunk) for index, text in enumerate(texts) for chunk in text)
    resident: dict[int, Engine] = {}

    def loaded(file: ModelFile) -> contextlib.AbstractContextManager[Engine]:
        if id(file) in resident:
            return contextlib.nullcontext(resident[id(file)])
        kv = "f16" if file is reference else kv_type
        return contextlib.closing(create_engine(*models.build(file, length), kv_type=kv, **placement))

    with contextlib.ExitStack() as stack:
        for file in filter(None, [*files, reference] if len(files) == 1 else []):
            resident[id(file)] = stack.enter_context(loaded(file))
        turn = 1 if resident else _turn_length(reference, length)
        advance = stack.enter_context(report.progress("Scoring", count * (len(files) + bool(reference))))
        while batch := list(islice(chunks, turn)):
            expected: dict[int, np.ndarray] = {}
            if reference:
                with loaded(reference) as engine:
                    for index, (_, chunk) in enumerate(batch):
                        expected[index] = perplexity.scored_logits(engine, chunk)
                        advance(1)
            for file, own in zip(files, tallies, strict=True):
                with loaded(file) as engine:
                    for index, (text, chunk) in enumerate(batch):
                        own[text].add(chunk, perplexity.scored_logits(engine, chunk), expected.get(index))
                        advance(1)
    return tallies
