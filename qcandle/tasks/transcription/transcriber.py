"""Long-form transcription: a window at a time, with temperature fallback and the no-speech test."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

import numpy as np

from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError, SettingError
from qcandle.runtime.encoder_input import EncoderInput
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.scheduler import Scheduler
from qcandle.runtime.sequence import Sequence
from qcandle.tasks.transcription import windows
from qcandle.tasks.transcription.audio import RATE, Audio, Recording
from qcandle.tasks.transcription.decoding import Decoding, log_sum_exp
from qcandle.tasks.transcription.result import Segment, Transcript
from qcandle.tasks.transcription.spectrogram import HOP, log_mel, mel_power
from qcandle.tasks.transcription.tokens import WhisperTokens
from qcandle.tasks.transcription.windows import STEP
from qcandle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from qcandle.models.whisper import Whisper

# The paper's settings (section 4.5).
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
MOST_COMPRESSION, LEAST_LOGPROB, NO_SPEECH = 2.4, -1.0, 0.6

_TASK_TOKENS = 3


class Transcriber:
    """Threads may share one: their windows are then decoded together."""

    def __init__(self, name: str, model: "Whisper", engine: Engine, tokenizer: Tokenizer, parallel: int) -> None:
        self.positions, self.bands, self._model, self._engine = model.encoder_context, model.mel_bands, model, engine
        self.vocabulary = WhisperTokens(name, tokenizer, engine.vocabulary, self.positions)
        self._scheduler, self._most_tokens = Scheduler(engine, parallel), engine.context // 2
        if self._most_tokens <= _TASK_TOKENS:
            raise QcandleError(f"A context of {engine.context} tokens is too small to transcribe. Leave out --context.")

    def start(
        self, audio: Audio, language: str | None = None, translate: bool = False, prompt: str | None = None,
        temperature: float = 0.0, name: str | None = None,
    ) -> "Transcription":  # fmt: skip
        """Checks the settings and opens the audio. `temperature` is that of each window's first attempt."""
        if not isinstance(prompt, str | None):
            raise SettingError("prompt", f"must be text, not {type(prompt).__name__}.")
        temperature = checked_number("temperature", temperature, float, 0, 1)
        language = self.vocabulary.checked_language(language)
        context = self.vocabulary.context(prompt or "", self._most_tokens - _TASK_TOKENS - 1)
        return Transcription(self, Recording(audio, name), language, bool(translate), context, temperature)

    def decode(self, mel: np.ndarray, job: "Transcription") -> tuple[Decoding | None, str, float]:
        """One window's decoding, or None if it has no speech; its language; and the probability that it has none."""
        vocabulary, attempts = self.vocabulary, []
        source = EncoderInput([0] * self.positions, self._model.encoder_inputs(mel))
        opening = Sequence()  # it holds the encoder's output for all the attempts
        logits = self._engine.step([Feed(opening, [vocabulary.start], source=source)])[0][0]
        no_speech = math.exp(logits[vocabulary.no_speech] - log_sum_exp(logits))
        language = job.language or max(vocabulary.languages, key=lambda code: logits[vocabulary.languages[code]])
        prompt = job.context + vocabulary.task(language, job.translate)
        longest = min(len(prompt) + len(job.prefix) + self._most_tokens, self._engine.context)
        for temperature in (job.temperature, *(each for each in TEMPERATURES if each > job.temperature)):
            attempt = self._run(Decoding(vocabulary, source, prompt, job.prefix, longest, temperature))
            if attempt.avg_logprob < LEAST_LOGPROB and no_speech > NO_SPEECH and not job.prefix:
                return None, language, no_speech
            if attempt.avg_logprob >= LEAST_LOGPROB and attempt.compression_ratio <= MOST_COMPRESSION:
                return attempt, language, no_speech
            attempts.append(attempt)
        best = max(attempts, key=lambda each: (each.compression_ratio <= MOST_COMPRESSION, each.avg_logprob))
        return best, language, no_speech

    def trim(self) -> None:
        self._engine.trim()

    def _run(self, request: Decoding) -> Decoding:
        self._scheduler.submit(request)
        try:
            self._scheduler.run_until(lambda: request.done)
        finally:
            request.fail(QcandleError("Transcription was interrupted. Ask again."))
        if request.error:
            raise request.error
        return request


class Transcription:
    """One recording in progress. Close it, or use it in a `with`."""

    def __init__(
        self, transcriber: Transcriber, recording: Recording, language: str | None, translate: bool,
        context: list[int], temperature: float,
    ) -> None:  # fmt: skip
        self._transcriber, self._recording = transcriber, recording
        self.language, self.translate, self.context, self.temperature = language, translate, context, temperature
        self.stated_duration = recording.duration
        self.prefix: list[int] = []  # the text of a segment that was carried over to the next window

    @property
    def seconds_done(self) -> float:
        return self._recording.position / RATE

    def __iter__(self) -> Iterator[list[Segment]]:
        """The segments of each window, which may be none."""
        positions = self._transcriber.positions
        while len(ahead := self._recording.peek(positions * STEP + 1)):
            samples = ahead[: positions * STEP]
            last, power = len(samples) == len(ahead), mel_power(samples, self._transcriber.bands, 2 * positions)
            heard = windows.audible(samples, power)
            skipped = 0 if self.prefix else windows.silent_start(heard, last)
            segments, advance = ([], skipped) if skipped else self._window(log_mel(power), heard, len(samples), last)
            self._recording.drop(min(advance * STEP, len(samples)))
            yield segments

    def result(self, segments: list[Segment] | None = None) -> Transcript:
        """Runs to the end, unless all the `segments` have been read already."""
        segments = [segment for window in self for segment in window] if segments is None else segments
        return Transcript("".join(each.text for each in segments).strip(), self.language, self.seconds_done, segments)

    def _window(self, mel: np.ndarray, heard: np.ndarray, samples: int, last: bool) -> tuple[list[Segment], int]:
        decoding, language, no_speech = self._transcriber.decode(mel, self)
        if not decoding:
            return [], windows.settle([], True, len(heard), last)[1]
        spans, advance = windows.settle(decoding.spans, decoding.ended, len(heard), last)
        seek = self._recording.position // HOP
        window = seek, decoding.temperature, decoding.avg_logprob, decoding.compression_ratio, no_speech
        spans = [span for span in spans if heard[span.start : span.end].any() or (self.prefix and not span.start)]
        self.prefix, segments = [], []
        if spans and windows.carries_over(spans[-1], advance, len(heard)):
            advance, self.prefix = spans[-1].start, spans.pop().tokens
        for span in spans:
            if (text := self._transcriber.vocabulary.tokenizer.decode(span.tokens)).strip():
                start, end = (self._recording.position + min(at * STEP, samples) for at in windows.trimmed(span, heard))
                segments.append(Segment(round(start / RATE, 3), round(end / RATE, 3), text, span.tokens, *window))
                self.language = language  # not before, since music or noise would decide it
        return segments, advance

    def close(self) -> None:
        self._recording.close()
        self._transcriber.trim()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
