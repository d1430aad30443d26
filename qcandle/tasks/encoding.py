"""What embedding and reranking share: many texts packed into each step, with no padding, and then pooled."""

from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.models.config_reader import LARGEST
from qcandle.models.pooling import EmbeddingSettings, HeadLayer, Pooling
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence
from qcandle.text.tokenizer import Tokenizer

_FIRST_CHARACTERS = 1 << 16


class Input(NamedTuple):
    ids: list[int]
    cut: bool = False  # it was too long, and has lost its end
    second: int = LARGEST  # where the second text of a pair starts
    unpooled: int = 0  # this many of the first tokens stay out of the mean


class Encoder:
    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, settings: EmbeddingSettings, head: list[HeadLayer]
    ) -> None:
        self._engine, self._tokenizer, self._settings, self._head = engine, tokenizer, settings, head
        self.max_length = min(settings.max_length, engine.context)
        added, letter = tokenizer.encode(""), tokenizer.encode("a")
        self._closing = added[-1:] if added and letter[-1] == added[-1] else []  # such as [SEP]
        self._opening = added[: len(added) - len(self._closing)]

    def batches(self, inputs: Iterable[Input]) -> Iterator[list[Input]]:
        """Those that share a step."""
        batch, tokens = list[Input](), 0
        for each in inputs:
            if batch and tokens + len(each.ids) > self._engine.backend.max_tokens:
                yield batch
                batch, tokens = [], 0
            batch.append(each)
            tokens += len(each.ids)
        if batch:
            yield batch

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        """With no added token. Of a text that is far too long only a beginning is read, itself still too long."""
        size = _FIRST_CHARACTERS
        while True:
            part = text[:size].lower() if self._settings.lowercase else text[:size]
            ids = self._tokenizer.encode(part, add_special=False, parse_special=parse_special)
            if size >= len(text) or len(ids) > 2 * self.max_length:
                return ids
            size *= 2

    def _warning_once(self, inputs: Iterable[Input]) -> Iterator[Input]:
        warned = False
        for index, each in enumerate(inputs):
            if each.cut and not warned:
                message = "Text %d has more than the model's %d tokens. It, and any other long text, is cut."
                log.warning(message, index, self.max_length)
                warned = True
            yield each

    def _pooled(self, inputs: Iterable[Input], pooling: Pooling) -> Generator[np.ndarray, None, None]:
        """Each one's vector after the head, or with no pooling its hidden states."""
        try:
            for batch in self.batches(inputs):
                feeds = [self._feed(each, 1 if pooling == "last" else len(each.ids)) for each in batch]
                for each, hidden in zip(batch, self._engine.step(feeds), strict=True):
                    if pooling == "mean":
                        vector = hidden[each.unpooled :].mean(0)
                    else:
                        vector = (hidden if pooling == "none" else hidden[0 if pooling == "cls" else -1]).copy()
                    for layer in self._head if pooling != "none" else ():
                        vector = layer(vector)
                    yield vector
        finally:
            self._engine.trim()

    def _feed(self, each: Input, outputs: int) -> Feed:
        types = (np.arange(len(each.ids)) >= each.second).astype(np.float32)
        return Feed(Sequence(), each.ids, outputs, inputs={"token_type": types[:, None]})


def checked_texts(texts: Iterable[str], method: str) -> Iterator[str]:
    """The list is checked at once, and each text as it is read."""
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        raise QcandleError(f"{method} takes a list of texts. Put a single text in a list.")

    def checked(index: int, text: object) -> str:
        if not isinstance(text, str):
            raise QcandleError(f"Text {index} is {type(text).__name__}, and {method} takes only str.")
        return text

    return (checked(*each) for each in enumerate(texts))
