"""The samples that a recipe asks for: from the user's text or audio, or from text that the model generates."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from qcandle import models
from qcandle.base import cache, report
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.base.version import VERSION
from qcandle.calibration import corpus, inputs
from qcandle.calibration.recipe import LEAST_TOKENS, Recipe
from qcandle.calibration.samples import Sample, batches, of_tokens
from qcandle.loaders.model_file import ModelFile
from qcandle.text import chunks
from qcandle.text.tokenizer import Tokenizer

T = TypeVar("T")

WINDOWS = 32  # of audio, by default. Each gives the decoder less than a hundred tokens
_SHORT_LINE = 4  # tokens


class Material:
    """Files are read, and refused, at once. What takes the model to make waits for `samples`."""

    tokens: int  # the most that an encoder or a decoder will read

    def __init__(self, file: ModelFile, recipe: Recipe, context: int, threads: int | None) -> None:
        self._file, self._threads, self._length = file, threads, min(chunks.LENGTH, context)
        self._model, self._tokenizer, self._seed = models.identify(file), Tokenizer(file.metadata), recipe.seed or 0
        self._given: list[Sample] = []
        self._audio: list[np.ndarray] = []
        text, audio, wanted = recipe.calibration_text, recipe.calibration_audio, recipe.tokens(self._model.width)
        if models.task(file) == "transcribe":
            if audio is None or text is not None:
                raise QcandleError(
                    f"{file.name} is a speech model, which is calibrated on recordings and not on text. "
                    "Give some with --calibration-audio."
                )
            self._listen(audio, recipe.calibration_tokens)
        elif audio is not None:
            raise QcandleError(f"{file.name} is not a speech model. Leave out --calibration-audio.")
        elif text is not None:
            self._given = (self._chunks if inputs.continues_text(file) else self._lines)(text, wanted)
            self.tokens = sum(sample.size for sample in self._given)
            if self.tokens < wanted / 2:
                log.warning("%s gives only %d tokens. A longer text calibrates better.", text, self.tokens)
        elif inputs.continues_text(file):
            self.tokens = -(-wanted // self._length) * self._length
        else:
            raise QcandleError(
                f"{file.name} cannot write its own calibration text. "
                "Give --calibration-text, with a typical input on each line."
            )

    def samples(self, fingerprint: str) -> list[Sample]:
        if self._audio:
            return _gathered(
                "Transcribing", inputs.transcribed(self._file, self._audio, self._threads), len(self._audio)
            )
        if self._model.encoder_decoder:
            answers = inputs.answered(self._file, self._given, self._seed, self._threads)
            return _gathered("Generating answers", answers, len(self._given))
        return self._given or self._generated(fingerprint)

    def _sampled(self, items: Iterable[T], count: int) -> list[T]:
        """Reservoir sampling."""
        random, kept = np.random.default_rng(self._seed), list[T]()
        for seen, item in enumerate(items, 1):
            if seen <= count:
                kept.append(item)
            elif (place := random.integers(seen)) < count:
                kept[place] = item
        return kept

    def _chunks(self, path: chunks.PathName, wanted: int) -> list[Sample]:
        tokens = chunks.read_tokens(path, self._tokenizer, parse_special=True)
        cut = chunks.cut(tokens, self._tokenizer, self._length, path)
        return of_tokens(self._sampled(cut, -(-wanted // self._length)))

    def _lines(self, path: chunks.PathName, wanted: int) -> list[Sample]:
        lines = self._sampled(inputs.lines(path, self._length), wanted // _SHORT_LINE)
        np.random.default_rng(self._seed).shuffle(lines)
        samples = next(batches(inputs.encoded(self._file, lines, self._length), max(wanted, 2 * LEAST_TOKENS)), [])
        if (count := sum(sample.size for sample in samples)) < LEAST_TOKENS:
            raise QcandleError(f"{path} has {count} tokens, but calibration takes {LEAST_TOKENS}. Give a longer text.")
        return samples

    def _listen(self, path: chunks.PathName, wanted: int | None) -> None:
        positions = self._model.encoder_context or 1
        count = -(-wanted // positions) if wanted else WINDOWS
        self._audio = self._sampled(inputs.windows(path, positions), count)
        self.tokens = len(self._audio) * positions
        if not self._audio:
            raise QcandleError(f"{path} holds no sound. Give a recording of speech.")
        if len(self._audio) < count / 2:
            log.warning("%s fills only %d of %d windows. More speech calibrates better.", path, len(self._audio), count)

    def _generated(self, fingerprint: str) -> list[Sample]:
        def generate() -> bytes:
            return np.array(corpus.generate(self._file, self.tokens, self._seed, self._threads), "<i4").tobytes()

        key = cache.digest(VERSION, fingerprint, f"{self.tokens} {self._seed}")
        tokens = np.frombuffer(cache.cached("calibration", key, generate), "<i4").tolist()
        return of_tokens(chunks.cut(iter(tokens), self._tokenizer, self._length, "The generated text"))


def _gathered(description: str, made: Iterable[Sample], count: int) -> list[Sample]:
    """The first is made before the progress bar starts, since loading the model shows its own."""
    rest = iter(made)
    samples = [next(rest)]
    with report.progress(description, count - 1) as advance:
        for sample in rest:
            samples.append(sample)
            advance(1)
    return samples
