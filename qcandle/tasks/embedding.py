"""Texts to vectors. Many texts are packed into each step, with no padding."""

from collections.abc import Iterable, Iterator

import numpy as np

from qcandle.base.errors import QcandleError, SettingError
from qcandle.base.report import log
from qcandle.models.pooling import POOLINGS, EmbeddingSettings, Pooling
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence
from qcandle.text.tokenizer import Tokenizer


class Embedder:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, settings: EmbeddingSettings) -> None:
        self._engine, self._tokenizer, self._settings = engine, tokenizer, settings
        self.width, self.max_length = engine.outputs["hidden"].width, min(settings.max_length, engine.context)
        added = tokenizer.encode("")
        self._closing = added[-1:] if added and tokenizer.encode("a")[-1] == added[-1] else []  # such as [SEP]

    def embed(
        self, texts: Iterable[str], pooling: Pooling | None = None, normalize: bool | None = None
    ) -> Iterator[np.ndarray]:
        """float32 [width] for each text, or with no pooling [tokens, width]. Texts are read as they are needed."""
        if isinstance(texts, str) or not isinstance(texts, Iterable):
            raise QcandleError("embed takes a list of texts. Put a single text in a list.")
        if pooling not in (None, *POOLINGS):
            raise SettingError("pooling", f"must be one of {', '.join(POOLINGS)}, not {pooling!r:.40}.")
        if normalize not in (None, False, True):
            raise SettingError("normalize", f"must be true or false, not {normalize!r:.40}.")
        normalize = self._settings.normalize if normalize is None else normalize
        return self._vectors(self._encoded(texts), pooling or self._settings.pooling, normalize)

    def _vectors(self, texts: Iterator[list[int]], pooling: Pooling, normalize: bool) -> Iterator[np.ndarray]:
        try:
            for batch in self._batches(texts):
                outputs = (1 if pooling == "last" else len(ids) for ids in batch)
                for hidden in self._engine.step([Feed(Sequence(), *feed) for feed in zip(batch, outputs, strict=True)]):
                    pooled = _pooled(hidden, pooling)
                    yield pooled / np.linalg.norm(pooled, axis=-1, keepdims=True).clip(1e-12) if normalize else pooled
        finally:
            self._engine.trim()

    def _encoded(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """A text that is too long loses its end, but not the special token that closes it."""
        warned = False
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise QcandleError(f"Text {index} is {type(text).__name__}, and only a str can be embedded.")
            if not (ids := self._tokenizer.encode(text)):
                raise QcandleError(f"Text {index} is empty, and this model adds no token of its own. Leave it out.")
            if len(ids) > self.max_length:
                if not warned:
                    message = "Text %d has %d tokens. It, and any other long text, is cut to the model's %d."
                    log.warning(message, index, len(ids), self.max_length)
                ids, warned = ids[: self.max_length - len(self._closing)] + self._closing, True
            yield ids

    def _batches(self, texts: Iterator[list[int]]) -> Iterator[list[list[int]]]:
        batch, tokens = list[list[int]](), 0
        for ids in texts:
            if batch and tokens + len(ids) > self._engine.backend.max_tokens:
                yield batch
                batch, tokens = [], 0
            batch.append(ids)
            tokens += len(ids)
        yield batch


def _pooled(hidden: np.ndarray, pooling: Pooling) -> np.ndarray:
    if pooling == "mean":
        return hidden.mean(0)
    return hidden.copy() if pooling == "none" else hidden[0 if pooling == "cls" else -1].copy()
