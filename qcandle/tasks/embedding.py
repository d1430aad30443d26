"""Texts to vectors."""

from collections.abc import Generator, Iterable, Iterator

import numpy as np

from qcandle.base.errors import QcandleError, SettingError
from qcandle.models.pooling import POOLINGS, Pooling
from qcandle.tasks.encoding import Encoder, Input, checked_texts


class Embedder(Encoder):
    @property
    def width(self) -> int:
        return len(self._head[-1].weight) if self._head else self._engine.outputs["hidden"].width

    def embed(
        self, texts: Iterable[str], pooling: Pooling | None = None, normalize: bool | None = None,
        prompt_name: str | None = None,
    ) -> Generator[np.ndarray, None, None]:  # fmt: skip
        """float32 [width] for each text, or with no pooling [tokens, width]. Texts are read as they are needed."""
        if pooling not in (None, *POOLINGS):
            raise SettingError("pooling", f"must be one of {', '.join(POOLINGS)}, not {pooling!r:.40}.")
        if normalize not in (None, False, True):
            raise SettingError("normalize", f"must be true or false, not {normalize!r:.40}.")
        inputs = self.inputs(checked_texts(texts, "embed"), prompt_name)
        return self.vectors(self._warning_once(inputs), pooling, normalize)

    def inputs(self, texts: Iterable[str | list[int]], prompt_name: str | None = None) -> Iterator[Input]:
        """A text that is too long loses its end, but not the special token that closes it. Ids get nothing added."""
        prompts, name = self._settings.prompts, self._settings.default_prompt if prompt_name is None else prompt_name
        if name not in ("", *prompts):
            known = f"one of {', '.join(prompts)}" if prompts else "left out, since this model has no named prompts"
            raise SettingError("prompt_name", f"is {name!r:.40}, but must be {known}.")
        prompt = prompts.get(name, "")
        excluded = prompt and not self._settings.pools_prompt
        unpooled = len(self._opening + self._encode(prompt, True)) if excluded else 0

        def prepared(index: int, text: str | list[int]) -> Input:
            ids = text if isinstance(text, list) else self._opening + self._encode(prompt + text, True) + self._closing
            if not ids:
                raise QcandleError(f"Text {index} is empty, and this model adds no token of its own. Leave it out.")
            if cut := len(ids) > self.max_length:
                ids = ids[: self.max_length - len(self._closing)] + self._closing
            return Input(ids, cut, unpooled=min(unpooled, len(ids) - 1))

        return (prepared(*each) for each in enumerate(texts))

    def vectors(
        self, inputs: Iterable[Input], pooling: Pooling | None = None, normalize: bool | None = None,
        dimensions: int | None = None,
    ) -> Generator[np.ndarray, None, None]:  # fmt: skip
        """Only the first `dimensions` are kept, and then normalized, which suits a Matryoshka model."""
        normalize = self._settings.normalize if normalize is None else normalize
        for whole in self._pooled(inputs, pooling or self._settings.pooling):
            vector = whole[..., :dimensions]
            yield vector / np.linalg.norm(vector, axis=-1, keepdims=True).clip(1e-12) if normalize else vector
