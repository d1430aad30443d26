"""Samples from a user's files, for the models that do not continue text: encoders, T5 and Whisper.

A decoder's tokens are the model's own answer to what its encoder has read.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from qcandle import models
from qcandle.base.errors import QcandleError
from qcandle.base.text_files import PathName, file_pieces
from qcandle.calibration import corpus, proxy
from qcandle.calibration.samples import Sample, batches
from qcandle.kernels.reference import ReferenceBackend
from qcandle.loaders.model_file import ModelFile
from qcandle.models.pooling import EmbeddingSettings
from qcandle.models.whisper import Whisper
from qcandle.runtime.encoder_input import EncoderInput
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence
from qcandle.tasks.embedding import Embedder
from qcandle.tasks.reranking import Reranker
from qcandle.tasks.transcription.audio import Recording
from qcandle.tasks.transcription.spectrogram import log_mel, mel_power
from qcandle.tasks.transcription.transcriber import Transcriber
from qcandle.tasks.transcription.windows import STEP
from qcandle.text.tokenizer import Tokenizer

LONGEST_ANSWER = 128  # tokens
_TOGETHER = 2048  # tokens of the prompts that are answered in one batch
_CHARACTERS = 4  # to a token, roughly
_AUDIO = {".aac", ".aif", ".aiff", ".flac", ".m4a", ".mka", ".mp3", ".mp4", ".oga", ".ogg", ".opus", ".wav", ".webm"}


def continues_text(file: ModelFile) -> bool:
    model = models.identify(file)
    return model.programs[0] == "decoder" and not model.encoder_decoder


def lines(path: PathName, length: int) -> Iterator[str]:
    """Those that are not blank. One of much more than `length` tokens is cut into several."""
    rest, most = "", _CHARACTERS * length
    for piece in chain(file_pieces(path), "\n"):
        *whole, rest = (rest + piece).split("\n")
        cut = len(rest) - len(rest) % most
        whole, rest = [*whole, rest[:cut]], rest[cut:]
        parts = (line[start : start + most].strip() for line in whole for start in range(0, len(line), most))
        yield from filter(None, parts)


def encoded(file: ModelFile, texts: Iterable[str], length: int) -> Iterator[Sample]:
    """As the encoder reads them in use. A reranker's query ends at a tab, or else is the first quarter of the words."""
    program, context = models.build(file, program="encoder")
    engine = Engine(program, ReferenceBackend(program, max_tokens=length), min(context, length))  # it loads nothing
    parts = engine, Tokenizer(file.metadata), EmbeddingSettings.read(file.name, file.metadata, False)
    embedder, reranker, reranks = Embedder(*parts, []), Reranker(*parts, []), models.task(file) == "rerank"
    for text in texts:
        words = text.split(" ")
        quarter = " ".join(words[: -(-len(words) // 4)])
        query, document = text.split("\t", 1) if "\t" in text else (quarter, text[len(quarter) :])
        (read,) = reranker.inputs(query, [document]) if reranks else embedder.inputs([text])
        types = (np.arange(len(read.ids)) >= read.second).astype(np.float32)[:, None]
        yield Sample(read.ids, {"token_type": types} if program.inputs else {})


def answered(file: ModelFile, prompts: Iterable[Sample], seed: int, threads: int | None) -> Iterator[Sample]:
    tokenizer, start, random = Tokenizer(file.metadata), models.identify(file).start_token, np.random.default_rng(seed)
    assert start is not None
    with proxy.engine(file, threads) as engine:
        for batch in batches(prompts, _TOGETHER):
            samples = [Sample([start], source=prompt) for prompt in batch]
            going = {
                s: Feed(Sequence(), [start], source=EncoderInput(p.tokens)) for s, p in zip(samples, batch, strict=True)
            }
            while going:
                for (sample, feed), logits in zip(list(going.items()), engine.step(list(going.values())), strict=True):
                    feed.tokens = [corpus.sample(logits[0, : len(tokenizer)], [], random)]
                    if feed.tokens[0] in tokenizer.end_ids or len(sample.tokens) >= min(LONGEST_ANSWER, engine.context):
                        del going[sample]
                    else:
                        sample.tokens.extend(feed.tokens)
            yield from samples


def windows(path: PathName, positions: int) -> Iterator[np.ndarray]:
    """16 kHz samples of a recording, or of those in a folder, for `positions` of the encoder at a time."""
    place = Path(os.path.expanduser(path))
    found = (each for each in place.rglob("*") if each.suffix.lower() in _AUDIO and not each.name.startswith("."))
    if not (files := sorted(found) if place.is_dir() else [place]):
        raise QcandleError(f"{path} holds no audio files. Give a recording, or a folder of them.")
    for each in files:
        with contextlib.closing(Recording(each)) as recording:
            while len(window := recording.peek(positions * STEP)):
                yield window.copy()
                recording.drop(len(window))


def transcribed(file: ModelFile, audio: Iterable[np.ndarray], threads: int | None) -> Iterator[Sample]:
    model = models.identify(file)
    assert isinstance(model, Whisper)
    with proxy.engine(file, threads) as engine:
        transcriber = Transcriber(file.name, model, engine, Tokenizer(file.metadata), 1)
        for window in audio:
            mel = log_mel(mel_power(window, model.mel_bands, 2 * model.encoder_context))
            with transcriber.start(window) as job:
                decoding, language, _ = transcriber.decode(mel, job)
            tokens = list(decoding.tokens) if decoding else transcriber.vocabulary.task(language, False)
            yield Sample(tokens, source=Sample([0] * model.encoder_context, model.encoder_inputs(mel)))
